"""Adapters' names, shapes and settings under fuzzing, and their lazy factors piece by piece."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import weightsmith as ws
from weightsmith.cli import main
from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters import factors
from weightsmith.weights.interop.adapters.applying import apply_adapter
from weightsmith.weights.interop.adapters.dialects import DIALECTS, parsed, written
from weightsmith.weights.interop.adapters.dialects.kohya_names import with_dots
from weightsmith.weights.interop.adapters.diffusion_names import module_key
from weightsmith.weights.tensor.arrays import ArrayTensor

WORDS = ["input_blocks", "double_blocks", "img_attn", "qkv", "op", "0", "1", "9" * 5000, "", "é\n"]
NAMES = st.lists(st.sampled_from(WORDS), max_size=5)
FORMS = [
    ["lora_down.weight", "lora_up.weight", "alpha"],
    ["lora_down.weight", "lora_up.weight", "lora_mid.weight"],
    ["lora_A.weight", "lora_B.weight"],
    ["lora_embedding_A", "lora_embedding_B"],
    ["lora_a", "lora_b"],
    ["hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"],
    ["lokr_w1", "lokr_w2"],
    ["lokr_w1", "lokr_w2_a", "lokr_w2_b", "lokr_t2"],
    ["diff"],
]
EXTRAS = ["dora_scale", "diff_b", "m", "hada_t1", "token_adapter.trainable_tokens_delta"]
SHAPES = st.just([2, 2]) | st.just([2, 2]) | st.lists(st.integers(0, 3), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(["x", "(", ""]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["x", "(", "scale"]), inner),
    max_leaves=3,
)
KEYS = """peft_type r lora_alpha rank_pattern target_modules target_parameters modules_to_save
    trainable_token_indices lora_parameters fine_tune_type peft_version""".split()  # noqa: SIM905


def lazy(shape):
    return ArrayTensor(np.random.default_rng(len(shape)).random(shape, np.float32) + np.float32(1))


@given(NAMES)
def test_dots_are_only_put_where_underscores_were(words):
    name = "_".join(words)
    dotted = with_dots(name)
    assert dotted is None or dotted.replace(".", "_") == name
    assert module_key("unet/" + ".".join(words)) == module_key("transformer/" + ".".join(words))


@pytest.mark.parametrize(
    ("name", "dotted"),
    [
        ("up_blocks.1.attentions.0.transformer_blocks.0.attn2.to_out.0", True),
        ("single_transformer_blocks.7.norm.linear", True),
        ("encoder.block.0.layer.1.DenseReluDense.wi_0", True),
        ("model.layers.3.mlp.shared_expert_gate", True),
        ("model.layers.3.conv.out_proj", False),
        ("model.layers.3.linear_attn.out_proj", False),
    ],
)
def test_dots_are_restored_rightly_or_not_at_all(name, dotted):
    assert with_dots(name.replace(".", "_")) == (name if dotted else None)


@settings(max_examples=200)
@given(
    st.sampled_from(["lora_unet_x", "unet.x", "x", "base_model.model.x", "lora_te9_x"]),
    st.sampled_from(FORMS),
    st.lists(st.sampled_from(EXTRAS), max_size=1),
    st.none() | st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
    st.data(),
)
def test_any_adapter_is_refused_or_converts_to_the_same_change(module, form, extra, config, data):
    def weights(adapter):
        return {name: x.numpy() for name, x in apply_adapter(base, adapter).items()}

    tensors = {}
    for part in form + extra:
        shape = () if part == "alpha" else tuple(data.draw(SHAPES))
        tensors[f"{module}.{part}"] = ArrayTensor(np.asarray(lazy(shape).numpy()))
    files = {}
    if config is not None:
        usual = {"peft_type": "LORA", "r": 2, "lora_parameters": {"scale": 2}}
        if "lora_a" not in form:
            del usual["lora_parameters"]
        files["adapter_config.json"] = json.dumps(usual | config).encode()
    try:
        adapter = parsed(Checkpoint(tensors, files=files))
        shapes = [change.shape for change in adapter.changes.values()] or [(2, 2)]
        base = Checkpoint({"x.weight": lazy(shapes[0]), "x.bias": lazy(shapes[0][:1])})
        expected = weights(adapter)
    except InputError:
        return
    for dialect in DIALECTS:
        other = None
        with suppress(InputError):
            other = written(adapter, dialect, base)
        if other is not None:
            for name, values in weights(parsed(other)).items():
                np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_up.weight": None}, "do not make a whole LoRA"),
        ({"lora_up.weight": np.ones((4, 3), np.float32)}, "cannot be multiplied"),
        ({"lora_up.weight": np.ones((4, 2), np.int8)}, "floats"),
        ({"alpha": np.array(np.nan, np.float32)}, "one finite number"),
        ({"oft_blocks": np.ones(2, np.float32)}, "oft_blocks"),
        ({}, "truncated"),
    ],
)
def test_damaged_file_is_named(tmp_path, capsys, changes, message):
    parts = {"lora_down.weight": np.ones((2, 4), "f"), "lora_up.weight": np.ones((4, 2), "f")}
    tensors = {f"lora_unet_x.{n}": x for n, x in (parts | changes).items() if x is not None}
    save_file(tensors, file := tmp_path / "mine.safetensors")
    if not changes:
        file.write_bytes(file.read_bytes()[:-3])
    assert main(["convert", str(file), str(tmp_path / "out"), "--dialect", "diffusers"]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert message in said
    assert "mine.safetensors" in said
    assert not (tmp_path / "out").exists()


def test_what_only_a_config_says_is_not_lost():
    pair = {f"diffusion_model.x.lora_{part}.weight": lazy((2, 2)) for part in "AB"}
    header = {"lora_adapter_metadata": '{"transformer.r": 2, "transformer.lora_alpha": 6}'}
    assert parsed(Checkpoint(pair, metadata=header)).changes["diffusion_model/x"].scale == 3
    config = {"adapter_config.json": b'{"peft_type": "LORA", "r": 2, "fan_in_fan_out": true}'}
    with pytest.raises(InputError, match="transposed"):
        written(parsed(Checkpoint(pair, files=config)), "kohya")


def test_layers_of_many_pieces(tmp_path):
    """The engine's threads each read a part, and no part starts at a row's beginning."""
    rng = np.random.default_rng(0)
    shapes = {"a.lokr_w1": (3, 3), "a.lokr_w2_a": (333, 4), "a.lokr_w2_b": (4, 401)}
    shapes |= {f"b.hada_w{n}_a": (999, 4) for n in "12"} | {
        f"b.hada_w{n}_b": (4, 1203) for n in "12"
    }
    parts = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    save_file({f"lora_unet_{name}": x for name, x in parts.items()}, tmp_path / "x.safetensors")
    zeros = {f"{name}.weight": np.zeros((999, 1203), np.float32) for name in "ab"}
    save_file(zeros, tmp_path / "base.safetensors")
    model = ws.load(f"{tmp_path}/base.safetensors+{tmp_path}/x.safetensors")
    lokr = np.kron(parts["a.lokr_w1"], parts["a.lokr_w2_a"] @ parts["a.lokr_w2_b"])
    first, second = (parts[f"b.hada_w{n}_a"] @ parts[f"b.hada_w{n}_b"] for n in "12")
    np.testing.assert_allclose(model["a.weight"].numpy(), lokr, rtol=1e-5)
    np.testing.assert_allclose(model["b.weight"].numpy(), first * second, rtol=1e-5)


@pytest.mark.parametrize("wide_row", [2, 100])
def test_factors_can_be_read_from_anywhere(monkeypatch, wide_row):
    monkeypatch.setattr(factors, "_CHUNK", 20)
    monkeypatch.setattr(factors, "_WIDE_ROW", wide_row)
    small, matrix, core = lazy((2, 3)), lazy((7, 5)), lazy((3, 7, 2, 2))
    x, y, z = (tensor.numpy() for tensor in (small, matrix, core))
    cases = [
        (factors.Transposed(matrix), y.T),
        (factors.KroneckerProduct(small, core, (6, 21, 2, 2)), np.kron(x[..., None, None], z)),
        (factors.TuckerFactor(core, matrix), np.einsum("ijkl,jp->ipkl", z, y)),
    ]
    for tensor, expected in cases:
        assert tensor.shape == expected.shape
        for step in 1, 11, 200:
            read, out = tensor.open(), np.empty(tensor.size, np.float32)
            for start in range(0, tensor.size, step):
                read(start, out[start : start + step])
            np.testing.assert_allclose(out, expected.reshape(-1), rtol=1e-6)
