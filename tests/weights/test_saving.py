import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model, save_file
from torch.testing import assert_close

import tiny
import weightsmith as ws

BERT = {key: value for key, value in tiny.LLAMA.items() if key != "num_key_value_heads"}
TIED = {
    "LlamaForCausalLM": {**tiny.LLAMA, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 48, "n_embd": 8, "n_layer": 1, "n_head": 2},
    "BertForMaskedLM": BERT,
    "T5ForConditionalGeneration": {"vocab_size": 48, "d_model": 8, "d_ff": 8, "num_layers": 1},
}


def contents(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def add_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture
def folder(llamas, tmp_path):
    return Path(shutil.copytree(llamas[0], tmp_path / "model"))


@pytest.mark.parametrize("kind", TIED)
def test_ties_are_written_once(kind, tmp_path):
    model = tiny.build(kind, **TIED[kind])
    stored = tiny.saved(model, tmp_path / "stored")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    doubled = {name: 2 * x for name, x in model.state_dict().items()}
    for number, first in enumerate([model, stored, tmp_path / "weights.pt"]):
        result = ws.load(first) + ws.load(stored)
        out = result.save(tmp_path / f"out{number}", shard_size="8KB", fsync=False)
        assert tiny.tensors_in(out).keys() == tiny.tensors_in(stored).keys()
        assert ws.load(out).ties == result.ties
        again = tiny.loaded(out)
        assert again.get_output_embeddings().weight is again.get_input_embeddings().weight
        assert_close(again.state_dict(), doubled)


def test_ties_of_a_plain_module(tmp_path):
    model, other = (torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2) for _ in range(2))
    out = ws.load(model).save(tmp_path / "out")
    assert set(tiny.tensors_in(out)) == {"0.weight", "0.bias"}
    state = ws.load(out).state_dict()
    assert state["1.weight"] is state["0.weight"]
    load_model(other, out / "model.safetensors")
    assert_close(other.state_dict(), model.state_dict())


def test_a_tied_name_that_the_metadata_uses(tmp_path):
    state = dict.fromkeys(["w", "format"], torch.ones(2))
    assert_close(ws.load(ws.load(state).save(tmp_path / "out")).state_dict(), state)


def test_tied_plus_untied_keeps_both_tensors(tmp_path):
    tied, untied = tiny.llama(tie_word_embeddings=True), tiny.llama(1)
    total = ws.arithmetic.add(ws.load(tied), untied, allow_crimes=True)  # they are unrelated
    again = tiny.loaded(total.save(tmp_path / "out"))
    assert not again.config.tie_word_embeddings
    assert_close(again.lm_head.weight, tied.lm_head.weight + untied.lm_head.weight)


def test_shards_load_in_transformers(llamas, tmp_path):
    seen = []
    halved = ws.load(llamas[0]).to("bf16")
    out = halved.save(tmp_path / "out", shard_size=4000, progress=lambda *pair: seen.append(pair))
    expected = {name: x.bfloat16() for name, x in tiny.tensors_in(llamas[0]).items()}
    size = sum(x.nbytes for x in expected.values())
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert (index["metadata"]["total_size"], seen[0], seen[-1]) == (size, (0, size), (size, size))
    assert_close(dict(tiny.loaded(out).state_dict()), expected, rtol=0, atol=0)


def test_a_wrapped_model_is_saved_under_its_own_names(tmp_path):
    model = tiny.llama()
    out = ws.load(torch.nn.DataParallel(model)).save(tmp_path / "out")
    assert_close(tiny.loaded(out).state_dict(), model.state_dict())


def test_side_files(folder, tmp_path):
    kept = {
        "tokenizer.json": b"{}",
        "tokenizer.model": b"pieces",
        "tokenizer_config.json": b'{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        "words.py": b"from .letters import x",
        "letters.py": b"x = 1",
        "chat_template.jinja": b"{{ messages }}",
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "generation_config.json": b'{"top_k": 3}',
        "preprocessor_config.json": b"{}",
    }
    add_files(folder, kept | dict.fromkeys(["train.py", "optimizer.pt", "README.md"], b"left"))
    written = contents((ws.load(folder) * 0.5).save(tmp_path / "out"))
    assert json.loads(written.pop("config.json")) == tiny.config_in(folder)
    del written["model.safetensors"]
    assert written == kept


def test_sentence_transformers_parts(folder, tmp_path):
    parts = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    files = {"1_Pooling/config.json": b"{}", "2_Dense/config.json": b"{}"}
    add_files(folder, files | {"modules.json": json.dumps(parts).encode()})
    (folder / "3_Normalize").mkdir()
    save_file({"linear.weight": torch.ones(2, 2)}, folder / "2_Dense/model.safetensors")
    out = (3 * ws.load(folder)).save(tmp_path / "out")
    assert contents(out).keys() == contents(folder).keys()
    assert tiny.tensors_in(out).keys() == tiny.tensors_in(folder).keys()
    ws.load(out).save(folder, overwrite=True)
    assert_close(tiny.tensors_in(folder / "2_Dense"), {"linear.weight": torch.full((2, 2), 3.0)})


def test_overwriting_replaces_the_whole_model(llamas, tmp_path):
    out = Path(tiny.saved(tiny.llama(), tmp_path / "out", max_shard_size="12KB"))
    before, new = contents(out), ws.load(llamas[1])
    with pytest.raises(ws.WeightsmithError, match="overwrite"):
        new.save(out)
    assert contents(out) == before
    assert contents(new.save(out, overwrite=True)).keys() == contents(llamas[1]).keys()
    assert_close(tiny.tensors_in(out), tiny.tensors_in(llamas[1]), rtol=0, atol=0)


def test_inputs_and_other_files_are_never_replaced(llamas, folder):
    before = contents(folder)
    with pytest.raises(ws.WeightsmithError, match="input"):
        (ws.load(llamas[1]) - folder).save(folder, overwrite=True)
    add_files(folder, {"notes.txt": b"mine"})
    with pytest.raises(ws.WeightsmithError, match=r"notes\.txt"):
        ws.load(llamas[1]).save(folder, overwrite=True)
    assert contents(folder) == before | {"notes.txt": b"mine"}


@pytest.mark.parametrize(("value", "factor"), [(torch.nan, 1), (torch.inf, 1), (6e4, 2)])
def test_nonfinite_results(value, factor, folder):
    result = ws.load({"bad": torch.tensor([1, value], dtype=torch.float16)}) * factor
    before = contents(folder.parent)
    with pytest.raises(ws.NonFiniteError, match="bad"):
        result.save(folder, overwrite=True)
    assert contents(folder.parent) == before
    with pytest.raises(ws.NonFiniteError, match="bad"):
        result.state_dict()
    result.save(folder, overwrite=True, allow_nonfinite=True)
    for state in tiny.tensors_in(folder), result.state_dict(allow_nonfinite=True):
        assert state["bad"].isfinite().tolist() == [True, False]


def test_a_file_name_is_not_made_a_folder(llamas, tmp_path):
    with pytest.raises(ws.InputError, match="saved as a folder"):
        ws.load(llamas[0]).save(tmp_path / "merged.ckpt")
