import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch

import runs
import tiny
import weightsmith as ws
from reports.browsing import PHONE, browser, visit  # noqa: F401
from weightsmith.cli import main

EXPERIMENT = """\
model: {type: encoder, backbone: {type: mlp, sizes: [4, 16, 8]}, features: 8}
tasks:
  most: {type: classification, data: {type: files, path: most}}
  least: {type: classification, data: {type: files, path: least}}
train:
  optimizer: {lr: 0.01}
  loaders: {train: {batch_size: 8}}
  stop: {max_steps: 20}
merges:
  average: {merge_method: linear}
  ties: {merge_method: ties, parameters: {density: 0.5}}
evaluate: {resamples: 50}
"""


def table(task, count):
    inputs = runs.points(count).tensors[0]
    classes = inputs[:, :3].argmax(1) if task == "most" else inputs[:, :2].argmin(1)
    names = ["one", "two", "three"] if task == "most" else ["0", "1"]
    rows = zip(inputs.tolist(), classes, strict=True)
    return [[*"abcd", "label"], *([*(f"{x:.2f}" for x in row), names[n]] for row, n in rows)]


def text_of(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.fixture
def file(tmp_path, monkeypatch):
    for task in "most", "least":
        (tmp_path / task).mkdir()
        for split, count in {"train": 80, "val": 20, "test": 60}.items():
            (tmp_path / task / f"{split}.csv").write_text(text_of(table(task, count)))
    (tmp_path / "experiment.yml").write_text(EXPERIMENT)
    monkeypatch.chdir(tmp_path)
    return Path("experiment.yml")


@pytest.fixture
def command(capsys):
    """As `tiny.command`, without the seconds that a new process takes to import torch."""

    def call(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return call


def run(file, *overrides, out="out", **keys):
    return ws.run(file, *overrides, out=out, quiet=True, **keys)


def ran(results, *kinds):
    return [f"{x.kind} {x.name}" for x in results.stages if not x.cached and x.kind in kinds]


def scores(results):
    return {row.name: row.scores for row in results.rows}


def weights(folder):
    return ws.load(folder).state_dict()


def test_what_a_run_leaves(file):
    results = run(
        file,
        "merges.weighted.merge_method=task_arithmetic",
        "merges.weighted.models=[most, {model: least, parameters: {weight: 0.5}}]",
    )
    base, most, least = map(
        weights, ["out/inputs/base", "out/experts/most/model", "out/experts/least/model"]
    )
    close = torch.testing.assert_close
    close(weights("out/merges/average"), {key: (most[key] + least[key]) / 2 for key in base})
    close(
        weights("out/merges/weighted"),
        {key: most[key] + (least[key] - base[key]) / 2 for key in base},
    )

    stored = json.loads(Path("out/results.json").read_text())
    assert (stored["format"], stored["seed"], stored["versions"]["torch"]) == (
        1,
        0,
        torch.__version__,
    )
    assert [row["name"] for row in stored["rows"][:2]] == ["base", "experts"]
    ties = next(row for row in stored["rows"] if row["name"] == "ties")
    assert (ties["recipe"], ties["mean"]) == (
        "merges/ties/recipe.yml",
        sum(ties["scores"].values()) / 2,
    )
    hashes = [
        *stored["tasks"]["most"]["hashes"].values(),
        *(x["hash"] for x in stored["models"].values()),
    ]
    assert len({*hashes, ties["hash"]}) == 7

    deltas = [
        torch.cat([(own[key] - base[key]).flatten() for key in base]) for own in (most, least)
    ]
    assert results.similarity.cosines[0][1] == pytest.approx(
        torch.cosine_similarity(*deltas, 0).item(), abs=1e-5
    )
    assert results.curves["most"]["train/loss"] == [
        (line["step"], line["train/loss"]) for line in runs.lines("out/experts/most", "train")
    ]
    assert not runs.lines("out/experts/most", "test")

    _, *rows = table("most", 60)
    shutil.move("out/merges/ties", "shipped")
    shutil.rmtree("out")
    predicted = ws.Predictor("shipped").predict("most", [[*map(float, row[:4])] for row in rows])
    assert (
        sum(x == row[4] for x, row in zip(predicted, rows, strict=True)) / 60
        == ties["scores"]["most"]
    )


@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
def test_only_stages_whose_inputs_have_changed_run_again(file):
    first, every = run(file), ("train", "merge", "score")
    again = run(file)
    assert (ran(again, *every), again.rows) == ([], first.rows)

    added = "merges.sum={merge_method: task_arithmetic}"
    assert ran(run(file, added), *every) == ["merge sum", "score sum"]
    shutil.move("most", "moved")
    same = (
        "tasks.most.data.path=moved",
        "train.loaders.train.num_workers=0",
        "tasks.most.metrics=[f1]",
    )
    assert ran(run(file, *same), "train", "merge") == []
    shutil.move("moved", "most")

    with open("most/test.csv", "a") as data:
        data.write("9,0,0,0,one\n")
    assert ran(run(file), *every) == [f"score {x}" for x in ("base", "experts", "average", "ties")]
    with open("least/train.csv", "a") as data:
        data.write("8,0,0,0,1\n")
    assert ran(run(file), "train", "merge") == ["train least", "merge average", "merge ties"]
    assert ran(run(file, "tasks.most.train.optimizer.eps=1e-6"), "train") == ["train most"]
    assert ran(run(file, "seed=1"), "train") == ["train most", "train least"]

    shutil.rmtree("out/merges/ties")
    with open("out/merges/average/model.safetensors", "r+b") as damaged:
        damaged.seek(-4, os.SEEK_END)
        damaged.write(b"\0\0\0\0")
    assert ran(run(file, "seed=1"), *every) == ["merge average", "merge ties"]


def test_a_change_to_the_users_own_code_trains_again(file):
    def scaled(factor):
        return {"most": {"transforms": [lambda x: x * factor]}}

    run(file, tasks=scaled(2))
    assert ran(run(file, tasks=scaled(2)), "train") == []
    assert ran(run(file, tasks=scaled(3)), "train") == ["train most"]
    assert ran(run(file, tasks={"most": {"transforms": [lambda x: x + 3]}}), "train") == [
        "train most"
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_carries_on_to_the_same_result(number, file, monkeypatch, capsys):
    Path("slow.py").write_text(
        "import os, time, weightsmith as ws\n"
        "@ws.register('hooks')\n"
        "class Slow(ws.Hook):\n"
        "    def on_step_end(self, run):\n"
        "        if run.step == 12 and len(run.task.labels) == 2 and 'WAIT' in os.environ:\n"
        "            open('waiting', 'w').close()\n"
        "            while os.path.exists('waiting'): time.sleep(0.01)\n"
    )
    overrides = "train.hooks=[slow]", "train.checkpoint.every_steps=5"
    arguments = ["run", file, "--out", "out", "--plugin", "slow.py", *overrides]
    command, env = [sys.executable, "-m", "weightsmith", *arguments], {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env={**os.environ, **env, "WAIT": "1"}) as process:
        while not Path("waiting").exists():
            assert process.poll() is None
            time.sleep(0.02)
        try:
            with pytest.raises(ws.InputError, match="Another run is working in out"):
                run(file)
        finally:
            process.send_signal(number)
            Path("waiting").unlink()
    assert process.returncode in (128 + number, -number)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "slow", None)  # so that it is forgotten after the test
    del sys.modules["slow"]
    import_module("slow")
    ws.run(file, *overrides, out="out")
    said = capsys.readouterr().err
    assert "Already trained: most" in said
    assert f"Resuming from step {12 if number == signal.SIGTERM else 10}." in said
    run(file, out="unbroken")
    torch.testing.assert_close(
        weights("out/merges/ties"), weights("unbroken/merges/ties"), rtol=0, atol=0
    )


def test_a_failed_merge_is_reported_and_names_stay_text(file, command, visit):  # noqa: F811
    names = "<img src=x onerror=alert(1)>", "=1+1", "../up"
    merges = "".join(f"  '{name}': linear\n" for name in names)
    broken = "  huge: {merge_method: task_arithmetic, parameters: {weight: 1e38, lambda: 1e38}}\n"
    file.write_text(
        EXPERIMENT.replace("merges:\n", f"merges:\n{broken}{merges}").replace(
            "  most:", "  </b>most:"
        )
    )
    done = command("run", file, "--out", "out")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: 1 merge failed: huge.")
    assert all(name in done.stdout for name in (*names, "huge", "ties"))
    assert len(os.listdir("out/merges")) == 5
    with open("out/results.csv", newline="", encoding="utf-8-sig") as sheet:
        assert {"'=1+1", "../up", "ties"} <= {row["name"] for row in csv.DictReader(sheet)}
    page = visit(Path("out/report.html"), PHONE)
    assert all(name in page.inner_text("body") for name in (*names, "</b>most", "huge"))
    assert ws.Predictor("out/merges/ties").labels["</b>most"] == ("one", "three", "two")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("density: 0.5", "density: half", r"line 11: .*density"),
        ("method: ties", "method: tise", r"line 11: .*Did you mean 'ties'"),
        ("method: linear", "method: slerp", r"line 10: .*exactly 1"),
        (
            "method: linear",
            "method: linear, models: [most, ./no/such/model]",
            r"line 10: .*./no/such/model",
        ),
        ("path: least", "path: lest", r"line 4: There is no lest.*'least'"),
        ("least}}", "least}, expert: ./no/such/model}", r"line 4: There is no file or folder"),
        ("least}}", "least}, train: {stop: {max_step: 1}}}", r"line 4: .*'max_steps'"),
        ("{lr: 0.01}", "{lr: 0.01, groups: [{match: nope}]}", r"nope"),
        ("train:\n", "train:\n  head: zero_shot\n", r"needs a CLIP"),
        ("features: 8", "feature: 8", r"line 1: .*'features'"),
        ("[4, 16", "[5, 16", r"The task most: The model cannot take a batch"),
        ("  average:", "  Base:", r"line 10: The name 'base' is taken"),
        ("method: linear", "method: linear, models: [mots]", "The experts are: most, least"),
        ("path: most}", "path: most}, metrics: [binary_f1]", "for two classes, not 3"),
        ("merges:", "merge:", r"line 9: .*'merges'"),
    ],
)
def test_everything_is_checked_before_the_first_stage(old, new, message, file, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    file.write_text(EXPERIMENT.replace(old, new))
    with pytest.raises(ws.InputError, match=message):
        run(file)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("least/train.csv", "1,2,x,4,0", r"least/train.csv, line 82: Its 'c' is 'x', not a number"),
        ("least/test.csv", "1,2,3,y,0", r"least/test.csv, line 62: Its 'd' is 'y'"),
        ("least/val.csv", "1,2,,4,0", r"least/val.csv, line 22: "),
        (
            "most/test.csv",
            "1,2,3,4,four",
            r"most/test.csv, line 62 of test: Its label 'four' is not among",
        ),
    ],
)
def test_a_bad_row_is_found_before_any_training(name, row, message, file):
    with open(name, "a") as data:
        data.write(row + "\n")
    with pytest.raises(ws.InputError, match=message):
        run(file)
    assert not Path("out").exists()


def test_a_doubtful_recipe_is_warned_of_once_before_training_and_in_the_results(file):
    said = []
    hook = runs.Call(on_train_start=lambda run: said.append(len(caught)))
    with pytest.warns(
        ws.WeightsmithWarning, match="The merge ties: .*`gamma` is ignored"
    ) as caught:
        results = run(file, "merges.ties.parameters.gamma=0.1", train={"hooks": [hook]})
    assert (said, len(caught)) == ([1, 1], 1)
    assert [flag.text for flag in results.flags if flag.kind == "merge"] == [str(caught[0].message)]


def test_data_as_people_save_it_gives_the_same_result(file):
    clean = run(file)
    forms = {
        "most/train": lambda rows: (
            "\ufeffMy data;;\n\n" + text_of(rows, ";").replace(".", ",")
        ).encode(),
        "most/test": lambda rows: text_of(rows, "\t").replace("\n", "\r\n\r\n").encode("utf-16"),
        "least/train": lambda rows: text_of(rows).upper().encode(),
        "least/test": lambda rows: text_of(
            [rows[0], *([*x[:4], f"{x[4]}.0"] for x in rows[1:])]
        ).encode(),
    }
    for name, form in forms.items():
        task, split = name.split("/")
        Path(f"{name}.csv").write_bytes(form(table(task, 80 if split == "train" else 60)))
    assert scores(run(file, out="saved")) == scores(clean)


def test_inputs_and_strangers_folders_are_never_replaced(file):
    run(file)
    with pytest.raises(
        ws.InputError, match=r"would replace out/merges/average, but .* is one of its inputs"
    ):
        run(file, "base=out/merges/average")
    Path("theirs/merges").mkdir(parents=True)
    with pytest.raises(ws.InputError, match="theirs holds merges"):
        run(file, out="theirs")


def test_an_earlier_runs_samples_do_not_pass_for_this_ones(file, command):
    def samples_after(*flags):
        assert command("run", file, "--out", "out", *flags).returncode == 0
        return sorted(x.name for x in Path("out").glob("[so]*"))

    assert samples_after("--profile", "sample") == ["sample.html", "sample.txt"]
    Path("out/ops.txt").write_text("mine")
    assert samples_after() == ["ops.txt"]


def test_given_experts_are_not_trained_and_a_probe_is_fitted_once(file):
    first = run(file, "train.head=frozen_probe")
    Path("out/experts/least/model/head.safetensors").unlink()
    given = [f"tasks.{name}.expert=out/experts/{name}/model" for name in ("most", "least")]
    second = run(file, "train.head=frozen_probe", *given, out="second")
    # One is for the expert that has no head, and the other is the base's own.
    assert ran(second, "train", "head") == ["head least", "head most"]
    assert scores(second) == scores(first)
    assert ran(run(file, "train.head=frozen_probe", *given, out="second"), "head") == []
    with pytest.raises(ws.InputError, match="The task least: There is no head"):
        run(file, *given, out="third")


@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
def test_evaluate_scores_folders_and_recipes_as_the_run_did(file, command):
    results, models = run(file), ["out/merges/ties", "out/merges/average/recipe.yml"]
    done = command("evaluate", file, *models, "--json", "evaluate.resamples=0")
    found = {row["name"]: row["scores"] for row in json.loads(done.stdout)["rows"]}
    names = dict(
        zip(["base", "experts", *models], ["base", "experts", "ties", "average"], strict=True)
    )
    assert found == {name: results[row].scores for name, row in names.items()}
    shutil.move("out/merges/ties", "shipped")
    alone = ws.evaluate(file, ["shipped"])
    assert scores(alone) == {"base": results["base"].scores, "shipped": results["ties"].scores}


def test_a_predictors_file_cannot_opt_in_to_code_and_a_newer_one_is_refused(real, tmp_path):
    tasks = {
        "a": {"type": "causal_lm", "data": {"test": [{"text": "abc"}]}, "expert": real["llama"]}
    }
    ws.run(base=real["llama"], tasks=tasks, merges={"m": "linear"}, out=tmp_path, quiet=True)
    folder = tmp_path / "merges/m"
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    config = tiny.config_in(folder) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    stored = json.loads((folder / "predictor.json").read_text())
    stored["model"]["options"] = {"trust_remote_code": True}
    (folder / "predictor.json").write_text(json.dumps(stored))
    assert ws.Predictor(folder).labels == {"a": None}
    (folder / "predictor.json").write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(ws.InputError, match="is in format 2"):
        ws.Predictor(folder)


def test_a_dry_run_estimates_each_merge_and_writes_nothing(file, command):
    methods = "iso-c", "wudi", "fisher", "regmean_plusplus", "adamerging", "greedy_soup", "ensemble"
    changes = [f"merges.m{n}={method}" for n, method in enumerate((*methods, "auto"))]
    changes += ["merges.ties.search.lambda=[1, 2]", "merges.average.distill.seconds=90"]
    done = command("run", file, "--out", "out", "--dry-run", *changes)
    assert (done.returncode, Path("out").exists()) == (0, False), done.stderr
    assert "It would first train 2 models: most, least." in done.stdout
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in done.stdout.split("\n") if line}
    assert rows["m7"].startswith("auto train+valid up to 10")
    assert rows["m0"].startswith("iso_c none")
    assert rows["ties"].startswith("ties valid")
    assert all(rows[f"m{n}"].endswith(("MB", "GB")) for n in range(8))


def test_the_demo_runs_offline_and_its_merges_differ_and_beat_the_base(
    command, tmp_path, monkeypatch
):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It is not offline."))
    # Or it distils to its deadline.
    monkeypatch.setattr("weightsmith.fusion.methods.auto._MOST_PASSES", 0)
    monkeypatch.setattr("weightsmith.fusion.methods.auto._LEAST_STEPS", 30)
    done = command("demo", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    base, _, *merges = (
        row["mean"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]
    )
    assert merges[0] - base >= 0.05
    assert merges[0] - merges[-1] >= 0.05
    assert (
        ran(run(tmp_path / "demo.yml", out=tmp_path), "pretrain", "train", "merge", "score") == []
    )
