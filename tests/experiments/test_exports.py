"""An experiment writes its winner in other formats, and scores those very files."""

import math

import peft
import pytest
import torch

import chatting
import fusions
import llama_cpp
import tiny
import weightsmith as ws
from weightsmith.experiments.api import preview_experiment

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
TEXTS = {"low": "abcdefghhgfedcbaab", "high": "STUVWXYZZYXWVUTSST"}
GGUF, ADAPTER = {"format": "gguf", "quantize": "q4_0"}, {"format": "adapter"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Each expert is a LoRA that has learnt one text."""
    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
    base = chatting.base(folder / "base", chatting.CHATML, **sizes)
    tasks = {}
    for name, text in TEXTS.items():
        torch.manual_seed(0)
        model = peft.get_peft_model(
            tiny.loaded(base), peft.LoraConfig(r=2, target_modules="all-linear")
        )
        ids = chatting.tokenizer()(text, return_tensors="pt").input_ids
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(15):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        model.save_pretrained(folder / name)
        rows = [{"text": text[:n]} for n in range(8, 16)]
        data = {"valid": rows[::2], "test": rows[1::2]}
        tasks[name] = {"type": "causal_lm", "data": data, "expert": str(folder / name)}
    merges = {
        "worse": {"merge_method": "task_arithmetic", "parameters": {"weight": -0.5}},
        "better": {"merge_method": "task_arithmetic", "parameters": {"weight": 0.7}},
    }
    return {"base": base, "tasks": tasks, "merges": merges}


def test_the_winner_is_written_read_back_and_scored(keys, tmp_path):
    exports = [GGUF, ADAPTER, ADAPTER | {"rank": 1}]
    results = ws.run(keys, out=tmp_path, export=exports, quiet=True)
    names = [row.name for row in results.rows]
    assert names[2:] == [
        "better",
        "worse",
        "better-Q4_0.gguf",
        "better-adapter",
        "better-adapter-r1",
    ]
    assert results.best == "better"
    merge, _, quantised, exact, cut = results.rows[2:]
    assert exact.scores == pytest.approx(merge.scores, rel=1e-4)
    assert exact.export.error < 1e-5 < cut.export.error
    assert cut.scores != pytest.approx(merge.scores, rel=1e-3)
    file = tmp_path / "exports/better-Q4_0.gguf"
    assert (tmp_path / quantised.export.path, quantised.export.size) == (file, file.stat().st_size)
    assert quantised.export.against_merge.value == pytest.approx(
        (quantised.mean or quantised.relative) - (merge.mean or merge.relative)
    )
    assert "The export better-Q4_0.gguf" in str(ws.Results.load(tmp_path))
    assert "relative error 0) scores the same as better." in str(results)
    assert "better-adapter-r1" in (tmp_path / "report.html").read_text()

    # The row has that file's perplexity, and not the merge's. In F32, llama.cpp rounds nothing.
    llama_cpp.run("llama-quantize", "--allow-requantize", file, tmp_path / "wide.gguf", "F32")
    losses = []
    for row in keys["tasks"]["low"]["data"]["test"]:
        ids = [*chatting.tokenizer()(row["text"]).input_ids, 257]
        logits = torch.as_tensor(llama_cpp.logits(tmp_path / "wide.gguf", ids))
        losses += torch.nn.functional.cross_entropy(
            logits[:-1], torch.tensor(ids[1:]), reduction="none"
        ).tolist()
    theirs = math.exp(sum(losses) / len(losses))
    assert abs(quantised.scores["low"] - theirs) < abs(merge.scores["low"] - theirs) / 10


def test_a_second_run_writes_only_what_is_gone_and_spares_the_users_files(keys, tmp_path):
    def written():
        results = ws.run(
            keys, out=tmp_path, export=[GGUF, ADAPTER | {"merge": "worse"}], quiet=True
        )
        return [x.name for x in results.stages if x.kind == "export" and not x.cached]

    (file := tmp_path / "exports/better-Q4_0.gguf").parent.mkdir()
    file.write_bytes(b"GGUF of my own")
    with pytest.raises(ws.InputError, match="which no run wrote"):
        written()
    file.unlink()
    assert written() == ["better-Q4_0.gguf", "worse-adapter"]
    assert written() == []
    file.unlink()
    assert written() == ["better-Q4_0.gguf"]


def test_a_dry_run_lists_them(keys, tmp_path):
    lines = preview_experiment(keys | {"export": GGUF}, [], tmp_path / "out")
    assert any(line.split() == ["export", "exports/best-Q4_0.gguf", "to", "do"] for line in lines)


@pytest.mark.parametrize(
    ("export", "fault"),
    [
        ([GGUF | {"quantize": "Q4_X"}], "Q4_X"),
        ([GGUF | {"rank": 4}], "takes no `rank`"),
        ([GGUF | {"merge": "beter"}], "no such merge.*better"),
        ([GGUF, GGUF], "another export"),
    ],
)
def test_a_bad_export_is_refused_before_anything_is_written(keys, tmp_path, export, fault):
    with pytest.raises(ws.InputError, match=fault):
        ws.run(keys, out=tmp_path / "out", export=export, quiet=True)
    assert not (tmp_path / "out").exists()


def test_a_model_that_gguf_cannot_hold_is_refused_before_any_merge(tmp_path):
    with pytest.raises(ws.InputError, match="GGUF"):
        ws.run(fusions.experiment(), out=tmp_path / "out", merges={"m": "linear"}, export=GGUF)
    assert not (tmp_path / "out").exists()
