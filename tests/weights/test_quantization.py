"""FP8 against torch's own conversion, and the schemes that are refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithNote

CODES = torch.linspace(-400, 400, 140).reshape(10, 14).to(torch.float8_e4m3fn)
BYTES = torch.ones(4, 4, dtype=torch.uint8)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 8]}
GROUPS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"block_structure": [4, 8]}}},
}


def stored(folder, tensors, settings=None):
    save_file({"norm.weight": torch.ones(3).bfloat16(), **tensors}, folder / "model.safetensors")
    config = {"text_config": {"quantization_config": settings}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_block(scale):
    return scale.repeat_interleave(4, -2).repeat_interleave(8, -1)[..., :10, :14]


@pytest.mark.parametrize(
    ("codes", "key", "shape", "settings", "spread"),
    [
        (CODES, "weight_scale", (), {"quant_method": "fp8"}, lambda x: x),
        (CODES.to(torch.float8_e5m2), "scale_weight", (1,), None, lambda x: x),
        (CODES, "weight_scale", (10, 1), {"quant_method": "fbgemm_fp8"}, lambda x: x),
        (CODES, "weight_scale", (10,), None, lambda x: x[:, None]),
        (CODES, "weight_scale_inv", (3, 2), BLOCKS, by_block),
        (CODES, "weight_scale", (3, 2), GROUPS, by_block),
        (CODES.repeat(3, 1, 1), "weight_scale_inv", (3, 3, 2), BLOCKS, by_block),
        (CODES.repeat(3, 1, 1), "weight_scale", (3,), None, lambda x: x[:, None, None]),
    ],
)
def test_fp8_is_multiplied_out(tmp_path, codes, key, shape, settings, spread):
    scale = torch.rand(shape) + 0.1
    tensors = {"x.weight": codes, f"x.{key}": scale, "x.input_scale": torch.ones(1)}
    with pytest.warns(WeightsmithNote, match="activation scales are dropped"):
        model = ws.load(stored(tmp_path, tensors, settings))
    expected = codes.float() * spread(scale)
    assert set(model) == {"x.weight", "norm.weight"}
    assert model.config == {"text_config": {}}
    assert torch.equal(model["x.weight"].torch(), expected.bfloat16())
    assert torch.equal(model.to("float32")["x.weight"].torch(), expected)


def test_codes_in_memory_are_not_averaged():
    models = [{"x.weight": CODES, "x.weight_scale": torch.tensor(scale)} for scale in (1.0, 3.0)]
    with pytest.warns(WeightsmithNote, match="FP8"):
        merged = ws.merge("linear", models)
    assert torch.equal(merged["x.weight"].torch().float(), 2 * CODES.float())


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"quant_method": "gptq"}, "GPTQ"),
        ({}, {"quant_method": "awq"}, "AWQ"),
        ({}, {"load_in_8bit": True}, "bitsandbytes"),
        ({}, {"quant_method": "novel"}, "novel"),
        ({}, {**GROUPS, "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"x.qweight": BYTES.int()}, None, "GPTQ or AWQ"),
        ({"x.weight": BYTES, "x.weight.absmax": torch.ones(1)}, None, "bitsandbytes"),
        ({"x.weight": BYTES.char(), "x.SCB": torch.ones(4)}, None, "bitsandbytes"),
        ({"x.down_proj_blocks": BYTES}, None, "MXFP4"),
        ({"x.down_proj": BYTES}, {"quant_method": "mxfp4"}, "unknown layout"),
        (
            {"x.weight": torch.ones(8, 1)},
            {"load_in_4bit": True, "bnb_4bit_quant_storage": "float32"},
            "unknown layout",
        ),
        ({"x.weight": BYTES, "x.weight_scale_2": torch.ones(1)}, None, "NVFP4"),
        ({"x.weight": BYTES.char()}, None, "int8 codes"),
        ({"x.weight": CODES}, BLOCKS, "no scale"),
        ({"x.weight": CODES.float(), "x.weight_scale": torch.ones(1)}, None, "is not FP8"),
        ({"x.weight": CODES, "x.weight_scale": torch.ones(2, 2)}, None, "weight_block_size"),
        ({"x.weight": CODES, "x.weight_scale": torch.ones(2, 2)}, BLOCKS, "weight_block_size"),
        (
            {"x.weight": CODES, "x.weight_scale": torch.ones(1), "x.scale_weight": torch.ones(1)},
            None,
            "several scales",
        ),
    ],
)
def test_refused_by_name(tmp_path, tensors, settings, message):
    with pytest.raises(InputError, match=message):
        ws.load(stored(tmp_path, tensors, settings))
