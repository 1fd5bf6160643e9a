"""Importance matrices, as `llama-imatrix` writes them for a tiny mixture of experts."""

import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import llama_cpp
import tiny_tokenizers
import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithWarning
from weightsmith.weights.gguf.imatrix import read_imatrix

every_format = pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imatrix")
    config = transformers.MixtralConfig(
        vocab_size=tiny_tokenizers.ROWS,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=3,
    )
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:  # so that some columns matter far more than others
            weight.data.log_normal_(0, 1)
    model.save_pretrained(folder / "model")
    tiny_tokenizers.save("llama3", folder / "model")
    ws.load(folder / "model").save(folder / "model.gguf")
    (folder / "text").write_text("\n".join(tiny_tokenizers.TEXTS * 3))
    for kind in "gguf", "dat":
        inputs = "-m", folder / "model.gguf", "-f", folder / "text", "-c", 64, "-t", 1
        output = "-o", folder / f"imatrix.{kind}", "--output-format", kind
        llama_cpp.run("llama-imatrix", *inputs, *output, "--no-ppl", "--process-output")
    return folder


def weights_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {x.name: gguf.quants.dequantize(x.data, x.tensor_type) for x in tensors}


@pytest.fixture(scope="module")
def shapes(folder):
    return {name: x.shape for name, x in weights_in(folder / "model.gguf").items()}


@every_format
def test_both_formats_give_the_ratios_that_were_measured(name, folder, shapes):
    stored = weights_in(folder / "imatrix.gguf")
    sums = {x.removesuffix(".in_sum2"): stored[x] for x in stored if x.endswith(".in_sum2")}
    got = read_imatrix(folder / name, shapes)
    assert got.keys() == sums.keys()
    assert got["blk.1.ffn_down_exps.weight"].shape == (3, 64)
    for key, tensor in got.items():
        ours, theirs = tensor.numpy(), sums[key].reshape(tensor.shape)
        np.testing.assert_allclose(ours / ours[:, :1], theirs / theirs[:, :1], rtol=1e-5)


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q4_0"])
def test_each_tensor_has_less_weighted_error_than_from_llama_quantize(mix, folder, tmp_path):
    source, imatrix = folder / "model.gguf", folder / "imatrix.gguf"
    ws.load(folder / "model").save(tmp_path / "ours.gguf", quantize=mix, imatrix=imatrix)
    llama_cpp.quantize(source, tmp_path / "theirs.gguf", mix, imatrix)
    exact, sums = weights_in(source), weights_in(imatrix)
    ours, theirs = weights_in(tmp_path / "ours.gguf"), weights_in(tmp_path / "theirs.gguf")
    assert ours.keys() == theirs.keys()
    for name, weight in exact.items():
        importance = sums.get(f"{name}.in_sum2", np.ones(1))[..., None, :]
        errors = [((x[name] - weight) ** 2 * importance).sum() for x in (ours, theirs)]
        assert errors[0] <= errors[1], name


@every_format
def test_that_of_another_model_is_refused(name, folder, shapes):
    others = {
        "which this model lacks": {x: y for x, y in shapes.items() if "blk.1." not in x},
        "nothing for the layer blk.2": shapes | {"blk.2.attn_q.weight": (256, 256)},
        "which needs 512": shapes | {"blk.0.attn_q.weight": (256, 512)},
        "which needs 256": shapes | {"blk.0.ffn_down_exps.weight": (4, 256, 64)},
    }
    for words, other in others.items():
        with pytest.raises(InputError, match=f"{name} is the .* of another model: .*{words}"):
            read_imatrix(folder / name, other)


def test_a_tensor_that_was_not_measured_is_named(folder, shapes):
    with pytest.warns(WeightsmithWarning, match=r"nothing for 1 tensor.*blk\.0\.ffn_up\.weight"):
        read_imatrix(folder / "imatrix.dat", shapes | {"blk.0.ffn_up.weight": (64, 256)})


def test_other_files_are_refused(folder, shapes):
    for name in "model.gguf", "text", "model/model.safetensors":
        with pytest.raises(InputError, match=f"{name} is .*not an importance matrix"):
            read_imatrix(folder / name, shapes)
    for name in "model", "missing":
        with pytest.raises(InputError, match=f"no file .*{name} to use"):
            read_imatrix(folder / name, shapes)


@every_format
@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_impossible_values_are_refused(name, value, folder, shapes, tmp_path):
    row = read_imatrix(folder / name, shapes)["blk.0.attn_output.weight"].numpy().tobytes()
    data = (folder / name).read_bytes().replace(row, np.float32(value).tobytes() + row[4:])
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=rf"{name} is damaged: .*blk\.0\.attn_output"):
        read_imatrix(tmp_path / name, shapes)


@every_format
def test_a_cut_or_changed_file_is_named_or_gives_usable_values(name, folder, shapes, tmp_path):
    whole, path = (folder / name).read_bytes(), tmp_path / name
    places = st.integers(0, 60) | st.integers(0, 2500) | st.integers(0, len(whole) - 1)

    @given(st.integers(0, len(whole) - 300))
    def cut(length):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=name):
            read_imatrix(path, shapes)

    @settings(max_examples=200)
    @given(st.dictionaries(places, st.integers(0, 255), min_size=1, max_size=3))
    def changed(changes):
        data = bytearray(whole)
        for place, byte in changes.items():
            data[place] = byte
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore", category=WeightsmithWarning):
                importances = read_imatrix(path, shapes)
        except InputError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert all(x.shape[-1] == shapes[key][-1] for key, x in importances.items())

    cut()
    changed()
