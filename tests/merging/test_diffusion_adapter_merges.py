"""Block weights, and adapters out of diffusion models, against real diffusers classes."""

import copy

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from diffusers.loaders.lora_conversion_utils import _maybe_map_sgm_blocks_to_diffusers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tiny
import weightsmith as ws
from weightsmith.cli import main
from weightsmith.diagnostics.errors import InputError, WeightsmithWarning
from weightsmith.merging.adapter_merging import merge_adapter
from weightsmith.merging.recipe.blocks import block_of, block_positions
from weightsmith.merging.recipe.settings import parse_setting

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote", "ignore::UserWarning:peft"
)

ATTENTION = "transformer_blocks_0_attn1_to_q"
TEXT = [f"text_model_encoder_layers_{n}_self_attn_out_proj" for n in range(2)]
# Each layer in kohya's spelling of diffusers' name, and of the original one.
LAYERS = {
    f"unet_down_blocks_0_attentions_0_{ATTENTION}": f"unet_input_blocks_1_1_{ATTENTION}",
    f"unet_down_blocks_0_attentions_1_{ATTENTION}": f"unet_input_blocks_2_1_{ATTENTION}",
    f"unet_mid_block_attentions_0_{ATTENTION}": f"unet_middle_block_1_{ATTENTION}",
    f"unet_up_blocks_1_attentions_2_{ATTENTION}": f"unet_output_blocks_5_1_{ATTENTION}",
    **{f"te_{name}": f"te1_{name}" for name in TEXT},
}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=6, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes
    )
    live = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[8, 8],
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            cross_attention_dim=8,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        vae=diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, sample_size=8),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=None,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return live, tiny.saved(live, tmp_path_factory.mktemp("pipeline"))


def kohya_file(path, layers, seed=0, **metadata):
    random, tensors = np.random.default_rng(seed), {}
    for layer in layers:
        tensors[f"lora_{layer}.lora_down.weight"] = random.normal(size=(2, 8)).astype("f")
        tensors[f"lora_{layer}.lora_up.weight"] = random.normal(size=(8, 2)).astype("f")
        tensors[f"lora_{layer}.alpha"] = np.array(0.5, "f")
    save_file(tensors, path, metadata or None)
    return str(path)


def deltas(path):
    tensors, found = load_file(path), {}
    for layer in (name.removesuffix(".alpha") for name in tensors if name.endswith(".alpha")):
        down, up = (tensors[f"{layer}.lora_{x}.weight"].astype(float) for x in ("down", "up"))
        found[layer.removeprefix("lora_")] = tensors[f"{layer}.alpha"] / len(down) * up @ down
    return found


def recipe(*pairs, **keys):
    models = [{"model": model, "parameters": {"weight": weight}} for model, weight in pairs]
    return {"merge_method": "task_arithmetic", "models": models, **keys}


def filters(**values):
    return [*({"filter": text, "value": x} for text, x in values.items()), {"value": 1}]


def output(unet, text_encoder):
    with torch.no_grad():
        text = text_encoder.eval()(torch.tensor([[0, 2, 3, 1]]))[0]
        return unet.eval()(torch.linspace(-1, 1, 256).reshape(1, 4, 8, 8), 5, text).sample


def output_with(pipeline, adapter):
    live = copy.deepcopy(pipeline)
    live.load_lora_weights(str(adapter))
    return output(live.unet, live.text_encoder)


@pytest.mark.parametrize("names", [list(LAYERS), list(LAYERS.values())], ids=["new", "original"])
@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (filters(down_blocks=2, mid_block=3, text_encoder=4), [2, 2, 3, 1, 4, 4]),
        (filters(**{"input_blocks.2.": 2, "up_blocks.1.attentions.2": 3}), [1, 2, 1, 3, 1, 1]),
        (filters(lora_unet_output_blocks_5_=2, lora_te=0), [1, 1, 1, 2, 0, 0]),
        (filters(IN01=2, M00=3, OUT05=4, BASE=5), [2, 1, 3, 4, 5, 5]),
        ([{"blocks": list(range(1, 18))}, {"value": 0}], [2, 3, 8, 11, 1, 1]),
        ([{"blocks": ",".join(map(str, range(26)))}, {"value": 0}], [2, 3, 13, 19, 0, 0]),
        ([1, 5], [1, 1, 3, 5, 1, 5]),
    ],
)
def test_blocks_are_weighted_with_and_without_a_base(pipeline, tmp_path, names, weight, expected):
    lora = kohya_file(tmp_path / "a.safetensors", names)
    ours, base = deltas(lora), pipeline[1]
    wanted = {name: x * ours[name] for name, x in zip(names, expected, strict=True) if x}
    on_base = recipe((f"{base}+{lora}", weight), base_model=base)
    for number, how in enumerate([recipe((lora, weight)), on_base]):
        out = merge_adapter(how, strict=True).save(tmp_path / f"{number}.safetensors", fsync=False)
        torch.testing.assert_close(deltas(out), wanted, atol=1e-4, rtol=0)


def test_the_two_sets_of_names_agree_with_diffusers(pipeline):
    keys = {f"lora_{name}.lora_down.weight": name for name in LAYERS.values() if "unet" in name}
    for key, original in _maybe_map_sgm_blocks_to_diffusers(keys, pipeline[0].unet.config).items():
        key = key.replace("input_", "down_").replace("output_", "up_").replace("middle_", "mid_")
        assert f"{key.partition('.')[0]}_weight" in block_of(f"lora_{original}.weight").spellings


def test_double_and_single_blocks(tmp_path):
    names = [f"unet_double_blocks_{n}_img_attn_proj" for n in range(2)]
    names += [f"unet_single_blocks_{n}_linear2" for n in range(3)]
    lora = kohya_file(tmp_path / "a.safetensors", names)
    for number, (weight, expected) in enumerate(
        [
            ([1, 5], [1, 2, 3, 4, 5]),
            (filters(**{"single_transformer_blocks.1.": 2, "D01": 3}), [1, 3, 1, 2, 1]),
            ([{"blocks": list(range(61))}, {"value": 0}], [3, 4, 22, 23, 24]),
        ]
    ):
        result = merge_adapter(recipe((lora, weight)), strict=True)
        out = deltas(result.save(tmp_path / f"{number}.safetensors", fsync=False))
        for name, share in zip(names, expected, strict=True):
            np.testing.assert_allclose(out[name], share * deltas(lora)[name], atol=1e-4)


@pytest.mark.parametrize("dialect", [None, "diffusers"])
def test_diffusers_runs_a_merge_of_differently_named_adapters(pipeline, tmp_path, dialect):
    live, base = pipeline
    a = kohya_file(tmp_path / "a.safetensors", LAYERS, 1, ss_output_name="a", ss_network_dim="2")
    b = kohya_file(tmp_path / "b.safetensors", LAYERS.values(), 2, ss_output_name="b")
    result = merge_adapter(recipe((a, 0.5), (b, [0.1, 0.4])), dialect=dialect)
    assert (result.dialect, set(result.ranks.values())) == (dialect or "kohya", {4})
    out = result.save(tmp_path / "out.safetensors", fsync=False)
    with safe_open(out, "np") as file:
        header = file.metadata()
    kept = [header[f"ss_{key}"] for key in ("output_name", "output_name.2", "network_dim")]
    assert kept == ["a", "b", "4"]
    how = recipe((f"{base}+{a}", 0.5), (f"{base}+{b}", [0.1, 0.4]), base_model=base)
    folder = ws.merge(how).save(tmp_path / "merged", fsync=False)
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet")
    expected = output(unet, transformers.CLIPTextModel.from_pretrained(folder / "text_encoder"))
    torch.testing.assert_close(output_with(live, out), expected, atol=1e-4, rtol=0)


def test_a_folder_is_written_again_from_its_recipe_which_names_no_base(tmp_path):
    a, b = (kohya_file(tmp_path / f"{seed}.safetensors", LAYERS, seed) for seed in (1, 2))
    weight = [{"blocks": list(range(17))}, {"value": 0}]
    out = merge_adapter(recipe((a, weight), (b, 1))).save(tmp_path / "out", fsync=False)
    assert "base_model" not in (out / "recipe.yml").read_text()
    again = merge_adapter(out / "recipe.yml").save(tmp_path / "again", fsync=False)
    name = "pytorch_lora_weights.safetensors"
    assert (again / name).read_bytes() == (out / name).read_bytes()


def test_adapters_of_other_generations_are_refused(tmp_path):
    a = kohya_file(tmp_path / "a.safetensors", LAYERS, 1, ss_base_model_version="sd_v1")
    b = kohya_file(tmp_path / "b.safetensors", LAYERS, 2, ss_base_model_version="sd_v2")
    with pytest.raises(InputError, match="different bases"):
        merge_adapter(recipe((a, 1), (b, 1)))


@pytest.mark.parametrize("dialect", ["diffusers", "kohya"])
def test_a_pipeline_is_extracted_with_its_convolutions(pipeline, tmp_path, dialect):
    live, base = pipeline
    tuned = copy.deepcopy(live)
    for layer in [*tuned.unet.modules(), *tuned.text_encoder.modules()]:
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.weight.data += 0.02 * torch.randn_like(layer.weight)
    out = tmp_path / "lora.safetensors"
    command = ["extract-lora", tiny.saved(tuned, tmp_path / "tuned"), "--base", base]
    assert main([*command, "--out", str(out), "--max-error", "1e-5", "--dialect", dialect]) == 0
    expected = output(tuned.unet, tuned.text_encoder)
    torch.testing.assert_close(output_with(live, out), expected, atol=1e-4, rtol=0)


def test_what_only_peft_can_hold(pipeline, tmp_path):
    live, base = pipeline
    unet = tiny.tuned(live.unet, 1)
    paths = tiny.saved(unet, tmp_path / "unet"), f"{base}/unet"
    out = ws.extract_lora(*paths, rank=64).save(tmp_path / "peft", fsync=False)
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(live.unet), out)
    expected = output(unet, live.text_encoder)
    torch.testing.assert_close(output(wrapped, live.text_encoder), expected, atol=1e-4, rtol=0)

    with pytest.warns(WeightsmithWarning, match="are left out"):
        result = ws.extract_lora(*paths, rank=64, dialect="kohya")
    changes = [x - live.unet.state_dict()[name] for name, x in unet.state_dict().items()]
    lost = sum(x.square().sum() for x in changes if x.ndim == 1)
    share = lost / sum(x.square().sum() for x in changes)
    assert result.error == pytest.approx(float(share.sqrt()), rel=1e-3)


def test_a_model_in_one_file_is_extracted(tmp_path):
    shapes = {
        "model.diffusion_model.input_blocks.1.0.in_layers.2.weight": (8, 8, 3, 3),
        "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q.weight": (8, 8),
        "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight": (24, 8),
    }
    random = np.random.default_rng(0)
    base = {name: random.normal(size=shape).astype("f") for name, shape in shapes.items()}
    model = {name: x + 0.1 * random.normal(size=x.shape).astype("f") for name, x in base.items()}
    save_file(base, tmp_path / "base.safetensors")
    out = ws.extract_lora(model, base, rank=8).save(tmp_path / "lora.safetensors", fsync=False)
    assert "lora_te2_text_model_encoder_layers_0_self_attn_k_proj.alpha" in load_file(out)
    rebuilt = ws.load(f"{tmp_path / 'base.safetensors'}+{out}")
    torch.testing.assert_close({name: x.numpy() for name, x in rebuilt.items()}, model)


def test_filters_mean_what_they_did_for_other_models():
    (entry,) = parse_setting([{"filter": "layers_1_block", "value": 1}]).entries
    assert not entry.matches("model.layers.1.block_sparse_moe.gate.weight")
    for wrong, message in [
        ({"blocks": [1, 2]}, "17 or 26"),
        ({"blocks": 1, "filter": "x"}, "no o"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_setting([wrong])


PIECES = ["unet/", "lora_te2_", "input_blocks", "up_blocks", "single_blocks", "middle_block"]
PIECES += ["attentions", "upsamplers", "conditioner.embedders", ".", "_", "0", "12", "٣", "\n"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), max_size=3))
def test_any_name_has_a_place_within_the_gradient(names):
    assert all(0 <= position <= 1 for position in block_positions(names).values())
