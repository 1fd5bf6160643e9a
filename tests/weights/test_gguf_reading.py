"""GGUF files as inputs: other programs' files, split ones, and damaged ones."""

import csv
import json
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chatting
import gguf_models as models
import llama_cpp
import tiny
import tiny_tokenizers
import weightsmith as ws
from weightsmith.cli import main
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.weights.gguf.arranging import Interleaved
from weightsmith.weights.gguf.configs import CONFIG_KEY
from weightsmith.weights.gguf.container import TensorInfo, header, read_container
from weightsmith.weights.gguf.parts import is_adapter_file
from weightsmith.weights.tensor.arrays import ArrayTensor

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
fuzzed = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = models.build("mistral").to(torch.bfloat16)
    return models.saved("mistral", tmp_path_factory.mktemp("mistral"), model)


@pytest.fixture(scope="module")
def file(source, tmp_path_factory):
    return ws.load(source).save(tmp_path_factory.mktemp("gguf") / "model.gguf")


def edited(file, out, changes=(), tensors=(), first=()):
    """A copy with other metadata, where None removes a key, or with other entries for tensors."""
    container = read_container(LocalFile(file))
    start = min(info.offset for info in container.tensors.values())
    table = {n: x._replace(offset=x.offset - start) for n, x in container.tensors.items()}
    table |= dict(tensors)
    metadata = dict(first) | container.metadata | dict(changes)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    out.write_bytes(header(metadata, table) + file.read_bytes()[start:])
    return out


def test_the_container_agrees_with_the_gguf_package(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_array("texts", ["", "Größe"])
    writer.add_array("numbers", [1, -2])
    writer.add_bool("flag", True)
    writer.add_float64("wide", 0.1)
    writer.add_tensor("w", np.arange(6, dtype=np.float16).reshape(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    data = (tmp_path / "theirs.gguf").read_bytes()
    container = read_container(LocalFile(tmp_path / "theirs.gguf"))
    metadata, (shape, code, offset) = container.metadata, container.tensors["w"]
    assert (metadata["texts"], metadata["flag"], metadata["wide"]) == (["", "Größe"], True, 0.1)
    assert (metadata["numbers"].tolist(), shape, code) == ([1, -2], (2, 3), 1)
    assert np.frombuffer(data, np.float16, 6, offset).tolist() == [0, 1, 2, 3, 4, 5]
    assert data.startswith(header(metadata, {"w": TensorInfo(shape, code, 0)}))


def test_a_list_of_texts_that_is_longer_than_one_read(tmp_path):
    metadata = {"texts": ["é" * (number % 50) for number in range(60_000)], "last": "end"}
    (tmp_path / "long.gguf").write_bytes(header(metadata, {}))
    assert read_container(LocalFile(tmp_path / "long.gguf")).metadata == metadata


@fuzzed
@given(
    st.integers(1, 5), st.integers(1, 4), st.integers(0, 200), st.integers(1, 200), st.booleans()
)
def test_any_run_of_interleaved_rows(pairs, width, start, count, undo):
    values = np.arange(3 * 2 * pairs * width, dtype=np.float32).reshape(-1, width)
    axes = (pairs, 2) if undo else (2, pairs)
    expected = values.reshape(3, *axes, width).swapaxes(1, 2).ravel()[start % values.size :][:count]
    found = np.empty_like(expected)
    Interleaved(ArrayTensor(values), 2 * pairs, undo).open()(start % values.size, found)
    np.testing.assert_array_equal(found, expected)


def test_it_merges_with_the_model_that_it_came_from(source, file, tmp_path):
    tuned = models.saved("mistral", tmp_path / "tuned", tiny.tuned(tiny.loaded(source), 5))
    found, expected = (
        ws.merge("linear", [first, tuned], dtype="bfloat16", strict=True).state_dict()
        for first in (file, source)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_quantised_by_llama_cpp(source, file, tmp_path):
    quantised = llama_cpp.quantize(file, tmp_path / "q8.gguf", "Q8_0")
    with pytest.warns(ws.WeightsmithWarning, match="q8.gguf is quantised, mostly as Q8_0"):
        read = ws.load(quantised)
    for name, tensor in ws.load(source).items():
        np.testing.assert_allclose(read[name].numpy(), tensor.numpy(), atol=5e-3)


def test_converting_to_another_type_and_to_a_folder(source, file, tmp_path):
    again, direct = tmp_path / "again" / "m.gguf", tmp_path / "direct" / "m.gguf"
    assert main(["convert", str(file), str(again), "--quantize", "q4_0"]) == 0
    assert main(["convert", str(source), str(direct), "--quantize", "q4_0"]) == 0
    np.testing.assert_array_equal(*(llama_cpp.logits(x, models.IDS) for x in (again, direct)))
    assert main(["convert", str(file), str(tmp_path / "folder")]) == 0
    assert tiny.config_in(tmp_path / "folder")["dtype"] == "bfloat16"


def test_another_type_keeps_the_licence_and_the_bases_but_a_merge_does_not(source, file, tmp_path):
    facts = {"general.license": "mit", "general.base_model.0.name": "A", "general.tags": ["chat"]}
    stale = {"general.quantized_by": "someone"}
    theirs = edited(file, tmp_path / "theirs.gguf", first=facts | stale)
    again = ws.convert(theirs, tmp_path / "again.gguf", quantize="Q8_0")
    found = {key: field.contents() for key, field in gguf.GGUFReader(again).fields.items()}
    assert {key: found[key] for key in (facts | stale) if key in found} == facts

    tuned = models.saved("mistral", tmp_path / "tuned", tiny.tuned(tiny.loaded(source), 5))
    merged = ws.merge("linear", [theirs, tuned]).save(tmp_path / "merged.gguf")
    assert facts.keys().isdisjoint(gguf.GGUFReader(merged).fields)


def test_an_adapter_is_told_by_its_type_wherever_that_key_stands(file, tmp_path):
    last = edited(
        edited(file, tmp_path / "a.gguf", {"general.type": None}),
        tmp_path / "b.gguf",
        {"general.type": "adapter"},
    )
    assert [is_adapter_file(x) for x in (file, tmp_path / "a.gguf", last)] == [False, False, True]


def test_inspect_and_a_dry_run_give_the_types_in_the_file(source, tmp_path, capsys):
    recipe, out = tmp_path / "recipe.yml", tmp_path / "q4.gguf"
    recipe.write_text(
        json.dumps({"merge_method": "passthrough", "models": [{"model": str(source)}]})
    )
    merge = ["merge", str(recipe), str(out), "--quantize", "Q4_0"]
    assert main([*merge, "--dry-run"]) == 0
    assert "mostly Q4_0" in capsys.readouterr().out
    assert main([*merge, "--quiet"]) == main(["inspect", str(out), "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    types = {tensor["name"]: tensor["dtype"] for tensor in model["tensors"]}
    assert types["model.layers.0.self_attn.q_proj.weight"] == "Q4_0"
    assert types["model.norm.weight"] == "float32"
    assert model["bytes"] == sum(tensor.n_bytes for tensor in gguf.GGUFReader(out).tensors)


def test_a_weight_that_f16_cannot_hold_is_refused(source, tmp_path):
    with pytest.raises(ws.WeightsmithError, match="too large for float16"):
        (ws.load(source) * 1e6).save(tmp_path / "model.gguf", quantize="F16")
    assert not any(tmp_path.iterdir())


def test_it_chats_as_its_source_does(source, file):
    answers = [ws.Conversation(x, max_new_tokens=6).ask("Hello world").text for x in (source, file)]
    assert answers[0] == answers[1] != ""


def test_an_experiment_scores_gguf_files_as_it_does_folders(tmp_path):
    base = models.build("llama")
    for seed, name in enumerate(["base", "a", "b"]):
        folder = models.saved("llama", tmp_path / name, tiny.tuned(base, seed, 0.01 * seed))
        ws.load(folder).save(tmp_path / f"{name}.gguf")
    rows = [{"text": text} for text in tiny_tokenizers.TEXTS]
    data = tmp_path / "data"
    data.mkdir()
    chatting.jsonl(data / "test.jsonl", rows)
    task = {"type": "causal_lm", "data": {"type": "files", "path": str(data)}, "input": "text"}

    def scores(ending):
        tasks = {name: {**task, "expert": f"{tmp_path / name}{ending}"} for name in "ab"}
        config = {"base": f"{tmp_path / 'base'}{ending}", "tasks": tasks}
        config["merges"] = {"mean": {"merge_method": "linear"}}
        ws.run(config, out=(out := tmp_path / f"out{len(ending)}"))
        with (out / "results.csv").open() as table:
            return [(row["name"], row["a"], row["b"]) for row in csv.DictReader(table)]

    found = scores(".gguf")
    assert found == scores("")
    assert len({row[1] for row in found}) == 3


def test_an_adapter_that_is_trained_on_it_names_the_file(file, tmp_path):
    data = chatting.jsonl(tmp_path / "train.jsonl", [{"text": x} for x in tiny_tokenizers.TEXTS])
    config = {
        "model": {"type": "causal_lm", "path": str(file), "lora": {"rank": 2}},
        "task": {"type": "causal_lm", "data": data, "input": "text"},
        "stop": {"max_steps": 1},
    }
    ws.train(config, out=tmp_path / "run")
    adapter = tmp_path / "run" / "model"
    stated = read_json(LocalFile(adapter / "adapter_config.json"))
    assert stated["base_model_name_or_path"] == str(file)
    assert ws.load(adapter).keys() == ws.load(file).keys()


def test_a_split_model(file, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, file, tmp_path / "m")
    first, second, third = sorted(tmp_path.iterdir())
    whole = ws.load(file).state_dict()
    for name in first, tmp_path:
        torch.testing.assert_close(ws.load(name).state_dict(), whole, rtol=0, atol=0)
    with pytest.raises(ws.InputError, match="only one of a model's 3 files"):
        ws.load(second)
    third.replace(second)
    with pytest.raises(ws.InputError, match=f"{second.name} is damaged"):
        ws.load(first)
    second.unlink()
    with pytest.raises(ws.InputError, match=second.name):
        ws.load(first)


def test_another_converters_mistral_is_told_by_its_name(file, tmp_path):
    for name, model_type in ("Mistral 7B", "mistral"), ("Other", "llama"):
        path = edited(file, tmp_path / f"{name}.gguf", {CONFIG_KEY: None, "general.name": name})
        config = ws.load(path).config
        assert (config["model_type"], config.get("sliding_window")) == (model_type, None)


def test_edited_settings_win_over_the_kept_config(file, tmp_path):
    path = edited(file, tmp_path / "x.gguf", {"llama.rope.freq_base": np.float32(77)})
    model = models.loaded(ws.load(path).save(tmp_path / "back"))
    as_floats = ws.load(path).save(tmp_path / "f32.gguf", quantize="F32")
    assert model.config.rope_parameters["rope_theta"] == 77
    assert models.error(llama_cpp.logits(as_floats, models.IDS), models.logits(model)) < 1e-3


@pytest.mark.parametrize(
    ("changes", "tensors", "named"),
    [
        ({"general.architecture": "mamba"}, {}, "general.architecture is 'mamba'"),
        ({"llama.block_count": np.uint32(1 << 31)}, {}, "llama.block_count should be"),
        ({"general.type": "imatrix"}, {}, "an importance matrix, not a model"),
        ({"llama.block_count": np.uint32(3)}, {}, "lacks blk.2"),
        ({"llama.attention.head_count": "four"}, {}, "llama.attention.head_count should be"),
        ({"llama.rope.scaling.type": "other"}, {}, "RoPE scaling"),
        ({"general.alignment": np.uint32(0)}, {}, "alignment"),
        ({}, {"extra": TensorInfo((8,), 0, 0)}, "overlap"),
        ({}, {"extra": TensorInfo((0,), 0, 0)}, "no place in GGUF for extra"),
        ({}, {"extra": TensorInfo((1 << 20, 1 << 20), 0, 0)}, "cut short"),
        ({}, {"extra": TensorInfo((256,), 16, 0)}, "IQ2_XXS"),
    ],
)
def test_faults_are_named(file, changes, tensors, named, tmp_path):
    with pytest.raises(ws.InputError, match=named) as caught:
        ws.load(edited(file, tmp_path / "bad.gguf", changes, tensors))
    assert "bad.gguf" in str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>",
        b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
        b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60),
        b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 1 << 40),
        b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 9, 1),
    ],
)
def test_impossible_headers_get_status_2(data, tmp_path, capsys):
    (tmp_path / "bad.gguf").write_bytes(data)
    assert main(["inspect", str(tmp_path / "bad.gguf")]) == 2
    assert "bad.gguf" in capsys.readouterr().err


@fuzzed
@given(st.data())
def test_a_cut_file_is_named(file, data):
    whole, cut = file.read_bytes(), file.with_name("cut.gguf")
    cut.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ws.InputError, match=r"cut\.gguf"):
        ws.load(cut)


@pytest.fixture(scope="module")
def bare_files(tmp_path_factory):
    """Without a tokenizer or a kept config, so that the fuzzer meets only this parser."""
    folder, files = tmp_path_factory.mktemp("bare"), []
    for family in "llama", "gemma3", "qwen2_moe", "granite4", "phi3":
        path = ws.load(models.saved(family, folder / family)).save(folder / f"{family}.gguf")
        keys = read_container(LocalFile(path)).metadata
        unwanted = [key for key in keys if key.startswith(("tokenizer.", CONFIG_KEY))]
        files.append(edited(path, path, dict.fromkeys(unwanted)))
    return files


@fuzzed
@given(st.data())
def test_damaged_headers(bare_files, data):
    file = data.draw(st.sampled_from(bare_files))
    content, path = bytearray(file.read_bytes()), file.with_name("damaged.gguf")
    for place, byte in data.draw(
        st.dictionaries(st.integers(4, 2500), st.integers(0, 255))
    ).items():
        content[place] = byte
    path.write_bytes(content)
    with models.read_or_named(path):
        assert "model.norm.weight" in ws.load(path)


ODD_VALUES = st.one_of(
    st.sampled_from([None, True, False, "yarn", "none", "[]", '{"model_type":"llama"}', ["a"]]),
    st.integers(-2, 70).map(np.int64),
    st.integers(0, 2**32 - 1).map(np.uint32),
    st.floats(width=32).map(np.float32),
    st.lists(st.integers(0, 4), max_size=3).map(np.int32),
)
OPTIONAL_KEYS = (
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    "rope.scaling.original_context_length",
    "attention.sliding_window_pattern",
    "ssm.conv_kernel",
)


@fuzzed
@given(st.data())
def test_odd_settings(bare_files, data):
    file = data.draw(st.sampled_from(bare_files))
    metadata = read_container(LocalFile(file)).metadata
    keys = [f"{metadata['general.architecture']}.{key}" for key in OPTIONAL_KEYS]
    keys = st.sampled_from([*metadata, *keys, CONFIG_KEY, "split.count"])
    changes = data.draw(st.dictionaries(keys, ODD_VALUES, min_size=1, max_size=3))
    path = edited(file, file.with_name("odd.gguf"), changes)
    with models.read_or_named(path):
        assert "model.norm.weight" in ws.load(path)
