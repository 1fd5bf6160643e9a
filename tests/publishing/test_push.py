"""Pushing with the real huggingface_hub, to a fake Hub on this machine."""

import json
import os
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import HfApi, ModelCard
from safetensors.numpy import save_file

import chatting
import runs
import tiny
import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.cli import main
from weightsmith.diagnostics.errors import (
    InputError,
    OutputError,
    WeightsmithNote,
    WeightsmithWarning,
)
from weightsmith.publishing.api import push

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

REPO = "owner/merged"


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "cache") as hub:
        assert HfApi().endpoint == hub.url
        hub.log_in()
        yield hub


def merge(out, *models, **options):
    entries = [{"model": str(model), "parameters": {"weight": 1}} for model in models]
    return ws.merge({"merge_method": "linear", "models": entries}).save(out, **options)


@pytest.fixture
def merged(llamas, tmp_path):
    return merge(tmp_path / "merged", *llamas[1:3])


def files_in(folder):
    paths = filter(os.path.isfile, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def card_of(hub, name=REPO):
    return ModelCard(hub.files(name)["README.md"].decode())


def test_a_merge_goes_up_private_in_one_commit_and_loads_from_there(hub, llamas, tmp_path, capsys):
    hub.add("ada/sql", llamas[1])
    commit = hub.add("bob/all", {f"chat/{n}": x for n, x in files_in(tmp_path / llamas[2]).items()})
    merged = merge(tmp_path / "merged", "ada/sql", "bob/all/chat", shard_size="20KB")
    before = files_in(merged)
    assert not main(["push", str(merged), REPO])
    assert f"{hub.url}/{REPO} (private)" in capsys.readouterr().out
    assert hub.repositories[REPO].private
    assert len(hub.repositories[REPO].commits) == 2  # the first is the empty repository's
    assert files_in(merged) == before
    assert hub.files(REPO).keys() == {*before, ".gitattributes"}
    card = card_of(hub)
    assert card.data.base_model == ["ada/sql", "bob/all"]
    assert (card.data.base_model_relation, card.data.library_name) == ("merge", "transformers")
    assert before["recipe.yml"].decode() in card.text
    assert f"bob/all/chat@{commit}" in card.text
    downloaded = transformers.AutoModelForCausalLM.from_pretrained(REPO, cache_dir=hub.cache)
    torch.testing.assert_close(downloaded.state_dict(), tiny.loaded(merged).state_dict())


@pytest.mark.parametrize("public", [True, False])
def test_visibility_is_as_asked_and_never_changes(hub, merged, public):
    push(merged, REPO, public=public)
    with pytest.raises(InputError, match="pass --public" if public else "do that yourself"):
        push(merged, REPO, public=not public)
    assert hub.repositories[REPO].private is not public
    assert len(hub.repositories[REPO].commits) == 2


def test_stale_files_of_the_earlier_model_go_and_others_stay(hub, merged):
    others = ["photo.png", "q4.gguf", "onnx/config.json", "checkpoint-5/model.safetensors"]
    stale = [
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "model.fp16.safetensors",
        "pytorch_model.bin",
        "adapter_config.json",
        "chat_template.jinja",
    ]
    hub.add(REPO, dict.fromkeys(others + stale, b"{}"), private=True)
    with pytest.warns(WeightsmithNote, match="are removed"):
        push(merged, REPO)
    assert hub.files(REPO).keys() == {*files_in(merged), *others}


def test_only_the_model_is_sent_and_no_local_path(hub, llamas, tmp_path):
    for name, source in zip(["secret-a", "secret-b"], llamas[1:], strict=False):
        shutil.copytree(source, tmp_path / name / "model")
    merged = merge(tmp_path / "merged", tmp_path / "secret-a/model", tmp_path / "secret-b/model")
    config = tiny.config_in(merged) | {"_name_or_path": str(tmp_path / "secret-a/model")}
    (merged / "config.json").write_text(json.dumps(config))
    own = files_in(merged)
    for name in ".env", "train.jsonl", "optimizer.pt", "answers.json", "data/x.bin", "LICENSE":
        (merged / name).parent.mkdir(exist_ok=True)
        (merged / name).write_text("words")
    with pytest.warns(WeightsmithNote, match="not sent: answers.json, data, optimizer.pt"):
        push(merged, REPO)
    assert hub.files(REPO).keys() == {*own, "LICENSE", ".gitattributes"}
    assert not [name for name, data in hub.files(REPO).items() if b"secret" in data]
    assert re.findall(r"model: (\S+)", hub.files(REPO)["recipe.yml"].decode()) == [
        "model",
        "model-2",
    ]


def test_a_users_card_is_kept_with_its_pictures(hub, merged):
    card = b"---\nlicense: mit\n---\n# Mine\n![](./plot.png)\n"
    (merged / "README.md").write_bytes(card)
    for name in "plot.png", "private.png":
        (merged / name).write_bytes(b"picture")
    push(merged, REPO)
    assert hub.files(REPO)["README.md"] == card
    assert [name for name in hub.files(REPO) if name.endswith(".png")] == ["plot.png"]


def test_our_card_is_replaced_on_the_hub_until_somebody_edits_it(hub, merged, llamas, tmp_path):
    push(llamas[0], REPO)
    push(merged, REPO)
    assert "## Recipe" in card_of(hub).text
    edited = hub.files(REPO)["README.md"].replace(b"Merged model", b"My model")
    hub.add(REPO, hub.files(REPO) | {"README.md": edited})
    push(llamas[0], REPO)
    assert hub.files(REPO)["README.md"] == edited
    assert "recipe.yml" not in hub.files(REPO)


def adapter_for(base, folder, name):
    model = peft.get_peft_model(tiny.loaded(base), peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name}))
    return folder


def test_an_adapter_names_its_base(hub, llamas, tmp_path):
    adapter = adapter_for(llamas[0], tmp_path / "lora", "ada/base")
    (adapter / "README.md").unlink()
    push(adapter, REPO)
    data = card_of(hub).data
    assert (data.base_model, data.base_model_relation) == (["ada/base"], "adapter")
    assert data.library_name == "peft"
    assert files_in(adapter).items() <= hub.files(REPO).items()


def test_the_local_base_that_peft_records_stays_here(hub, llamas, tmp_path):
    adapter = adapter_for(llamas[0], tmp_path / "lora", str(llamas[0]))
    assert str(llamas[0]) in (adapter / "README.md").read_text()
    push(adapter, REPO)
    assert not [
        name
        for name, data in hub.files(REPO).items()
        if os.fsencode(os.path.dirname(llamas[0])) in data
    ]


@pytest.mark.parametrize("named", ["loose/extra.safetensors", "loose"])
def test_one_file_joins_a_model_without_disturbing_it(hub, merged, tmp_path, named):
    push(merged, REPO)
    before = hub.files(REPO)
    (tmp_path / "loose").mkdir()
    save_file({"w": np.ones(2, np.float32)}, file := tmp_path / "loose/extra.safetensors")
    push(tmp_path / named, REPO)
    assert hub.files(REPO) == before | {file.name: file.read_bytes()}


def test_a_gguf_file_has_the_lineage_in_its_header(hub, tmp_path):
    base = chatting.base(tmp_path / "base", chatting.CHATML)
    hub.add("ada/one", base)
    tiny.tuned(tiny.loaded(base), 1).save_pretrained(base)
    hub.add("bob/two", base)
    file = merge(tmp_path / "m.gguf", "ada/one", "bob/two")
    assert ws.push(file, REPO) == f"{hub.url}/{REPO}"
    assert hub.files(REPO)["m.gguf"] == file.read_bytes()
    data = card_of(hub).data
    assert (data.base_model, data.base_model_relation) == (["ada/one", "bob/two"], "merge")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    def task(count):
        rows = [{"input": x.tolist(), "label": int(y)} for x, y in runs.points(count)]
        return {"type": "classification", "data": {"train": rows[:40], "test": rows[40:]}}

    out = tmp_path_factory.mktemp("secret") / "run"
    config = {
        "model": {"type": "mlp", "sizes": [4, 8, 3]},
        "tasks": {"a|<b>`x`": task(70), "plain": task(80)},
        "merges": {"mean": "linear"},
        "train": {"optimizer": {"lr": 0.05}, "stop": {"max_steps": 5}},
        "evaluate": {"resamples": 20},
    }
    return out, ws.run(config, out=out, quiet=True)


def test_a_merge_of_an_experiment_has_its_scores(hub, experiment):
    out, results = experiment
    push(out / "merges/mean", REPO)
    text = card_of(hub).text
    lines = [line for line in text.splitlines() if line.startswith("|")][2:]
    for line, task in zip(lines, results.tasks, strict=True):
        cells = re.split(r"(?<!\\)\|", line)[1:-1]
        figures = [float(cell.split()[0]) for cell in cells[2:]]
        scores = [100 * results[row].scores[task] for row in ("base", "experts", "mean")]
        assert figures == pytest.approx(scores, abs=0.006)
    assert lines[0].startswith("| `` a\\|<b>`x` `` |")
    assert "merge_method: linear" in text
    assert not [name for name, x in hub.files(REPO).items() if b"secret" in x or b"../" in x]
    with pytest.raises(InputError, match=r"whole experiment.*merges/mean"):
        push(out, REPO)


def test_exports_have_their_own_scores_and_their_merges_recipe(hub, tmp_path):
    base = chatting.base(tmp_path / "base", chatting.CHATML, hidden_size=32, intermediate_size=64)
    hub.add("ada/base", base)
    tasks = {}
    for name in "ab":
        expert = str(adapter_for(base, tmp_path / name, "ada/base"))
        tasks[name] = {"type": "causal_lm", "data": {"test": [{"text": "abcd"}]}, "expert": expert}
    config = {
        "base": "ada/base",
        "tasks": tasks,
        "merges": {"mean": "linear"},
        "export": [{"format": "gguf", "quantize": "Q8_0"}, {"format": "adapter"}],
    }
    results = ws.run(config, out=tmp_path / "run", quiet=True)
    gguf, adapter = (row for row in results.rows if row.export)
    for row, tag, relation in (gguf, "gguf", "finetune"), (adapter, "lora", "adapter"):
        push(tmp_path / "run" / row.export.path, f"owner/{tag}")
        card = card_of(hub, f"owner/{tag}")
        assert (card.data.base_model, card.data.base_model_relation) == (["ada/base"], relation)
        assert tag in card.data.tags
        assert "merge_method: linear" in card.text
        line = next(line for line in card.text.splitlines() if line.startswith("| `a`"))
        figures = [float(cell.split()[0]) for cell in line.split("|")[-3:-1]]
        assert figures == pytest.approx([results["mean"].scores["a"], row.scores["a"]], rel=1e-3)
        assert "(https://huggingface.co/ada/base) + `a`\n- The expert for `b`" in card.text
        assert not [x for x in hub.files(f"owner/{tag}").values() if str(tmp_path).encode() in x]
    assert {"mean-Q8_0.gguf", "mean-Q8_0.Modelfile"} < hub.files("owner/gguf").keys()
    read_back = ws.load("owner/gguf/mean-Q8_0.gguf").state_dict()
    torch.testing.assert_close(read_back, ws.load(tmp_path / "run" / gguf.export.path).state_dict())
    torch.testing.assert_close(
        ws.load("owner/lora").state_dict(), ws.load(tmp_path / "run/merges/mean").state_dict()
    )


def test_weights_that_changed_since_get_no_scores(hub, experiment, tmp_path):
    out = shutil.copytree(experiment[0], tmp_path / "run")
    weights = out / "merges/mean/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.warns(WeightsmithWarning, match="no scores"):
        push(out / "merges/mean", REPO)
    assert "## Scores" not in card_of(hub).text


def test_a_recipe_cannot_end_its_block(hub, merged):
    with (merged / "recipe.yml").open("w") as file:
        file.write("merge_method: linear\nname: |\n  ```\n  <script>\n")
    push(merged, REPO)
    assert "````yaml\nmerge_method: linear\nname: |\n  ```\n  <script>\n````" in card_of(hub).text


def test_bad_input_is_refused_before_any_request(hub, merged, tmp_path):
    cut = shutil.copytree(merged, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 5000)
    (tmp_path / "empty").mkdir()
    trained = tmp_path / "lora.safetensors"
    save_file({"w": np.ones(2, np.float32)}, trained, {"ss_output_dir": "/home/ada/out"})
    for folder, name, message in [
        (cut, REPO, "cut/model.safetensors"),
        (tmp_path / "absent", REPO, "no file or folder"),
        (tmp_path / "empty", REPO, "holds no weights"),
        (merged / "model.safetensors", REPO, "Push that folder"),
        (merged / "recipe.yml", REPO, "neither a folder"),
        (trained, REPO, "home folder, under ss_output_dir"),
        *((merged, x, "OWNER/NAME") for x in ("name", "a/b/c", "a/b@main", "a/b c", "")),
    ]:
        with pytest.raises(InputError, match=message):
            push(folder, name)
    assert hub.requests == []


def test_failures_say_how_to_mend_them(hub, merged):
    with pytest.raises(InputError, match="may not write to other/model"):
        push(merged, "other/model")
    hub.before_commit = lambda: hub.add(REPO, {"theirs.txt": b""})
    with pytest.raises(OutputError, match="changed during the upload"):
        push(merged, REPO)
    (merged / "README.md").write_text("---\nlicense: wrong\n---\n")
    with pytest.raises(InputError, match=r"(?s)refused the card.*not allowed"):
        push(merged, REPO)
    assert hub.files(REPO) == {"theirs.txt": b""}
    hub.log_in("hf_expired")
    with pytest.raises(InputError, match=r"does not accept your token.*hf auth login") as error:
        push(merged, REPO)
    assert "hf_expired" not in str(error.value)
    hub.stop()
    with pytest.raises(OutputError, match="Check the connection"):
        push(merged, REPO)
    hub.log_in("")
    with pytest.raises(InputError, match=r"there is none.*hf auth login"):
        push(merged, REPO)
    hub.go_offline()
    with pytest.raises(InputError, match="Unset HF_HUB_OFFLINE"):
        push(merged, REPO)
