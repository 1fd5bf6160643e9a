"""Complex numbers, AMD's FP8 and the types of under a byte, against torch and safetensors."""

import json

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithNote

FNUZ = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def one_tensor(path, code, shape, data):
    entry = {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"x": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


@pytest.mark.parametrize(("code", "size"), [("F4", 8), ("F6_E2M3", 12), ("F6_E3M2", 12)])
def test_types_of_under_a_byte_are_copied(tmp_path, code, size):
    path = one_tensor(tmp_path / "in.safetensors", code, [2, 8], bytes(range(size)))
    out = ws.convert(path, tmp_path / "out.safetensors")
    assert safetensors.deserialize(out.read_bytes()) == safetensors.deserialize(path.read_bytes())
    other = one_tensor(tmp_path / "other.safetensors", code, [2, 8], bytes(size))
    with pytest.raises(InputError, match="cannot be merged"):
        ws.merge("linear", [path, other])


def test_f4_is_torchs_packed_type_and_rows_are_whole_bytes(tmp_path):
    path = one_tensor(tmp_path / "in.safetensors", "F4", [2, 8], bytes(range(8)))
    found, expected = ws.load(path)["x"].torch(), load_file(path)["x"]
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with pytest.raises(InputError, match="end within a byte"):
        ws.load(one_tensor(path, "F4", [2, 3], bytes(3)))


@pytest.mark.parametrize("dtype", FNUZ)
def test_every_fnuz_code_has_torchs_value(dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    np.testing.assert_array_equal(ws.load({"x": codes})["x"].numpy(), codes.float().numpy())


@pytest.mark.parametrize("dtype", FNUZ)
def test_scaled_fnuz_weights_are_merged(tmp_path, dtype):
    codes, paths = torch.linspace(-200, 200, 12).reshape(3, 4).to(dtype), []
    for scale in 1.0, 3.0:
        paths.append(tmp_path / f"{scale}.safetensors")
        save_file({"x.weight": codes, "x.weight_scale": torch.tensor(scale)}, paths[-1])
    with pytest.warns(WeightsmithNote, match="FP8"):
        merged = ws.merge("linear", paths)
    assert torch.equal(merged["x.weight"].torch().float(), 2 * codes.float())


LAYER = "model.diffusion_model.x"
VALUES = torch.linspace(-1, 1, 12).reshape(3, 4)
ROUNDED = VALUES.to(torch.float8_e4m3fn)


@pytest.mark.parametrize("dtype", [*FNUZ, torch.float8_e4m3fn])
def test_a_diffusion_file_that_was_only_rounded_to_fp8_is_read(tmp_path, dtype):
    path, name = tmp_path / "in.safetensors", f"{LAYER}.weight"
    others = {
        "text_encoders.t5xxl.transformer.shared.weight": (100 * VALUES).to(dtype),
        "first_stage_model.quant_conv.weight": VALUES,
    }
    save_file({name: VALUES.to(dtype), **others}, path)
    with pytest.warns(WeightsmithNote, match="the values themselves"):
        model = ws.load(path)
    saved = load_file(model.save(tmp_path / "out.safetensors"))[name]
    assert saved.dtype == dtype
    assert torch.equal(saved.float(), VALUES.to(dtype).float())
    assert torch.equal((model * 2)[name].torch().float(), 2 * saved.float())


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [
        ({"model.layers.0.mlp.up_proj.weight": ROUNDED}, None),
        ({f"{LAYER}.weight": (200 * VALUES).to(ROUNDED.dtype)}, None),
        ({f"{LAYER}.weight": ROUNDED, f"{LAYER}.scale": torch.ones(1)}, None),
        ({f"{LAYER}.weight": ROUNDED, "scaled_fp8": torch.ones(2).to(ROUNDED.dtype)}, None),
        ({f"{LAYER}.weight": ROUNDED}, {"_quantization_metadata": "{}"}),
    ],
)
def test_other_fp8_without_scales_is_refused(tmp_path, tensors, metadata):
    save_file(tensors, path := tmp_path / "in.safetensors", metadata)
    with pytest.raises(InputError, match="no scale beside it"):
        ws.load(path)


def complex_models():
    return [{"w": torch.randn(5, 3, dtype=torch.complex64), "b": torch.randn(3)} for _ in range(2)]


def test_complex_tensors_are_saved_and_read(tmp_path):
    state = complex_models()[0]
    state["conjugate"] = state["w"].clone().conj()
    saved = load_file(ws.load(state).save(tmp_path / "x.safetensors"))
    torch.testing.assert_close(saved, state, rtol=0, atol=0)
    torch.save(saved, tmp_path / "x.pt")
    torch.testing.assert_close(ws.load(tmp_path / "x.pt").state_dict(), state, rtol=0, atol=0)


def test_complex_tensors_are_added_and_scaled_but_not_multiplied():
    a, b = complex_models()
    found = (ws.load(a) - 0.25 * ws.load(b)).state_dict()
    torch.testing.assert_close(found, {name: a[name] - 0.25 * b[name] for name in a})
    length = torch.cat([a["w"].flatten(), a["b"]]).norm().item()
    assert ws.arithmetic.norm(a) == pytest.approx(length)
    for undefined in lambda x: x * x, lambda x: x**2, lambda x: x + 1:
        with pytest.raises(InputError, match="is complex"):
            undefined(ws.load(a))


def test_complex_tensors_are_merged_by_sums_and_otherwise_must_agree():
    a, b = complex_models()
    a["b"] = b["b"] + 0.01
    merged = ws.merge("linear", [a, b], weight=[0.25, 0.75]).state_dict()
    torch.testing.assert_close(merged, {name: 0.25 * a[name] + 0.75 * b[name] for name in a})
    with pytest.raises(InputError, match="cannot be merged"):
        ws.merge("ties", [a], base=b, density=0.5)
    b["w"] = a["w"].clone()
    assert torch.equal(ws.merge("ties", [a], base=b, density=0.5)["w"].torch(), a["w"])
