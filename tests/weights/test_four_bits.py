"""bitsandbytes' and transformers' own decoding are the references."""

import json

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithNote
from weightsmith.weights.comparing import peek
from weightsmith.weights.tensor import codes

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

STATE = "x.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def stored(folder, tensors, settings=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def quantized(shape=(8, 64), **options):
    options = {"quant_type": "nf4", "compress_statistics": True, **options}
    packed, state = bnb.quantize_4bit(torch.randn(shape), **options)
    parts = {f"x.weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    return {"x.weight": packed, **parts}, bnb.dequantize_4bit(packed, state)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def assert_any_run_is_read(tensor, expected):
    flat = expected.flatten().numpy()
    for start, count in (0, 1), (1, 64), (63, 130), (len(flat) // 2 - 3, 7), (len(flat) - 5, 5):
        found = peek(tensor, start, count)
        np.testing.assert_allclose(found, flat[start : start + count], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 256), {}),
        ((7, 67), {}),
        ((16, 128), {"blocksize": 128, "quant_storage": torch.bfloat16}),
    ],
)
def test_bitsandbytes_codes_are_decoded(tmp_path, kind, twice, shape, options):
    tensors, expected = quantized(shape, quant_type=kind, compress_statistics=twice, **options)
    model = ws.load(stored(tmp_path, tensors))
    assert list(model) == ["x.weight"]
    torch.testing.assert_close(model["x.weight"].torch(), expected, rtol=1e-5, atol=1e-7)
    assert_any_run_is_read(model["x.weight"], expected)


def test_a_model_that_transformers_saved_in_4_bits(llamas, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.LlamaForCausalLM.from_pretrained(
        llamas[0], quantization_config=four_bits, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "in")
    expected = {name: x.data for name, x in model.named_parameters()}
    for name, x in model.named_parameters():
        if hasattr(x, "quant_state"):
            expected[name] = bnb.dequantize_4bit(x.data, x.quant_state)
    with pytest.warns(WeightsmithNote, match="bitsandbytes"):
        ws.convert(tmp_path / "in", tmp_path / "out")
    assert "quantization_config" not in tiny.config_in(tmp_path / "out")
    torch.testing.assert_close(tiny.loaded(tmp_path / "out").state_dict(), expected)
    merged = ws.merge("linear", [str(tmp_path / "in"), llamas[1]]).state_dict()
    other = tiny.tensors_in(llamas[1])
    torch.testing.assert_close(
        merged, {name: (x + other[name]) / 2 for name, x in expected.items()}
    )


@pytest.mark.parametrize("ending", ["", ".absmax", ".quant_map", ".nested_absmax"])
def test_a_short_or_missing_part_is_named(tmp_path, ending):
    tensors, name = quantized()[0], f"x.weight{ending}"
    with pytest.raises(InputError, match=f"{name} has the wrong|its codes"):
        ws.load(stored(tmp_path, tensors | {name: tensors[name][:-1]}))
    del tensors[name]
    with pytest.raises(InputError, match=f"{name} is missing"):
        ws.load(stored(tmp_path, tensors))


def test_any_settings_are_read_or_refused(tmp_path):
    tensors, refusals = quantized()[0], []
    state = json.loads(bytes(tensors[STATE].tolist()))
    scalars = st.none() | st.integers() | st.floats() | st.text(max_size=3)

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.sampled_from(sorted(state)), scalars | st.lists(scalars, max_size=3))
    def check(key, value):
        text = torch.tensor(list(json.dumps(state | {key: value}).encode()), dtype=torch.uint8)
        try:
            values = ws.load(stored(tmp_path, tensors | {STATE: text}))["x.weight"].numpy()
        except InputError as error:
            refusals.append(str(error))
        else:
            assert values.size == 8 * 64

    check()
    assert refusals
    assert all("x.weight" in text for text in refusals)


@pytest.mark.parametrize("band_bytes", [700, 1 << 20])
def test_mxfp4_is_decoded_and_turned_as_transformers_does(tmp_path, monkeypatch, band_bytes):
    monkeypatch.setattr(codes, "BAND_BYTES", band_bytes)
    blocks, scales = random_bytes(3, 20, 5, 16), random_bytes(3, 20, 5, low=110, high=140)
    expected = convert_moe_packed_tensors(blocks, scales)
    tensors = {
        "mlp.experts.down_proj_blocks": blocks,
        "mlp.experts.down_proj_scales": scales,
        # OpenAI's own code keeps the stored order.
        "mlp.mlp2_weight.blocks": blocks.clone(),
        "mlp.mlp2_weight.scales": scales.clone(),
    }
    model = ws.load(stored(tmp_path, tensors, {"quant_method": "mxfp4"}))
    wanted = {"mlp.experts.down_proj": expected, "mlp.mlp2_weight": expected.mT}
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)
    for name, values in wanted.items():
        assert_any_run_is_read(model.to("float32")[name], values.float())


def test_compressed_tensors_packs_mxfp4_by_rows(tmp_path):
    blocks, scales = random_bytes(1, 6, 2, 16), random_bytes(1, 6, 2, low=120, high=130)
    tensors = {"x.weight_packed": blocks.reshape(6, 32), "x.weight_scale": scales[0]}
    layout = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    found = ws.load(stored(tmp_path, tensors, layout))["x.weight"].torch()
    assert torch.equal(found, convert_moe_packed_tensors(blocks, scales)[0].T)
    with pytest.raises(InputError, match="packed"):
        ws.load(stored(tmp_path, tensors))


def test_a_decoded_gpt_oss_has_the_logits_of_its_values(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": 20}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny.build(
        "GptOssForCausalLM", num_local_experts=3, num_experts_per_tok=2, **sizes, **counts
    )
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        blocks = random_bytes(experts, outputs, inputs // 32, 16)
        scales = random_bytes(*blocks.shape[:-1], low=120, high=125)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    folder = tmp_path / "in"
    model.config.architectures = ["GptOssForCausalLM"]
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    ids = torch.arange(8)[None]
    found = tiny.loaded(ws.convert(folder, tmp_path / "out"))(ids).logits
    torch.testing.assert_close(found, model(ids).logits)


@pytest.mark.parametrize("scales", [random_bytes(2, 3), torch.ones(2, 4), random_bytes()])
def test_scales_that_do_not_fit_mxfp4_are_refused(tmp_path, scales):
    with pytest.raises(InputError, match="x_scales does not hold a byte for each 32"):
        ws.load(stored(tmp_path, {"x_blocks": random_bytes(2, 4, 16), "x_scales": scales}))
