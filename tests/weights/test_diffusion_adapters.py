"""Diffusion models' adapters, against diffusers' own loading and peft's layers."""

import copy
import re

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from safetensors.torch import load_file, save_file

import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithNote

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote", "ignore::UserWarning:peft"
)

UNET = "model.diffusion_model."
IN_RESNETS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
OUTSIDE_BLOCKS = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.3.0.op",
    "up_blocks.0.upsamplers.0": "output_blocks.2.2",
}


def original(name):
    """The name that Stable Diffusion's authors give to a layer of the tiny UNet."""
    if "resnets" in name:
        name = ".".join(IN_RESNETS.get(part, part) for part in name.split("."))
    for new, old in OUTSIDE_BLOCKS.items():
        name = re.sub(f"^{new}", old, name)
    if match := re.match(r"(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)(.*)", name):
        side, first = ("input", 1) if match[1] == "down" else ("output", 0)
        block = first + 3 * int(match[2]) + int(match[4])
        return f"{side}_blocks.{block}.{int(match[3] == 'attentions')}{match[5]}"
    return name


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=6, num_hidden_layers=1, **sizes)
    pipeline = diffusers.StableDiffusionXLPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[8, 16],
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            cross_attention_dim=16,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        vae=diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(text),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text),
        tokenizer=None,
        tokenizer_2=None,
        scheduler=diffusers.DDIMScheduler(),
    )
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("sdxl"))
    return pipeline, folder


def fused(pipeline, adapter):
    """The pipeline's weights once diffusers has loaded the adapter and merged it."""
    pipeline = copy.deepcopy(pipeline)
    pipeline.load_lora_weights(str(adapter))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    parts = {n: x for n, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}
    return {f"{n}/{key}": x for n, part in parts.items() for key, x in part.state_dict().items()}


def assert_same(ours, theirs):
    ours, theirs = (
        {name.replace("text_model.", ""): x for name, x in each.items()} for each in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def kohya_parts(key, shape, rank, alpha):
    parts = {
        "lora_down.weight": 0.2 * torch.randn(rank, *shape[1:]),
        "lora_up.weight": 0.2 * torch.randn(shape[0], rank, *[1] * (len(shape) - 2)),
        "alpha": torch.tensor(alpha),
    }
    return {f"{key.replace('.', '_')}.{name}": x for name, x in parts.items()}


def kohya_file(pipeline, file, rename):
    tensors = {}
    for name, layer in pipeline.unet.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and "block" in name:
            rank = layer.weight.ndim
            tensors |= kohya_parts(f"lora_unet_{rename(name)}", layer.weight.shape, rank, 1.5)
    for prefix, encoder in ("te1", pipeline.text_encoder), ("te2", pipeline.text_encoder_2):
        for name, layer in encoder.named_modules():
            if name.endswith(("_proj", "fc1", "fc2")):
                key = f"lora_{prefix}_text_model_{name.removeprefix('text_model.')}"
                tensors |= kohya_parts(key, layer.weight.shape, 2, 3.0)
    save_file(tensors, file)
    return file


@pytest.fixture(scope="module")
def kohya(sdxl, tmp_path_factory):
    """A file with the authors' block names, as for SDXL, and what diffusers makes of it."""
    file = kohya_file(sdxl[0], tmp_path_factory.mktemp("kohya") / "x.safetensors", original)
    return file, fused(sdxl[0], file)


def test_kohya_on_a_pipeline(sdxl, kohya):
    assert_same(ws.load(f"{sdxl[1]}+{kohya[0]}").state_dict(), kohya[1])


def test_converted_files_load_in_diffusers(sdxl, kohya, tmp_path):
    file, expected = kohya
    there = ws.convert(file, tmp_path / "there", dialect="diffusers")
    back = ws.convert(there, tmp_path / "back.safetensors", dialect="kohya")
    for adapter in there, back:
        assert_same(fused(sdxl[0], adapter), expected)
        assert_same(ws.load(f"{sdxl[1]}+{adapter}").state_dict(), expected)
    assert load_file(back).keys() == load_file(file).keys()  # kohya's names for SDXL
    same = ws.convert(file, tmp_path / "same.safetensors")
    torch.testing.assert_close(load_file(same), load_file(file))
    with pytest.raises(InputError, match="one model's adapter"):
        ws.convert(file, tmp_path / "peft", dialect="peft")


def test_an_unknown_layout_keeps_the_block_names_of_diffusers(sdxl, tmp_path):
    layer, file = "up_blocks.0.attentions.1.proj_in", tmp_path / "x.safetensors"
    tensors = kohya_parts("lora_te2_text_model.encoder.layers.0.mlp.fc1", (12, 8), 2, 1.0)
    save_file(tensors | kohya_parts(f"lora_unet_{layer}", (16, 16, 1, 1), 2, 1.0), file)
    with pytest.warns(WeightsmithNote, match="convert it with --base"):
        kept = ws.convert(file, tmp_path / "kept.safetensors")
    assert load_file(kept).keys() == load_file(file).keys()
    renamed = ws.convert(file, tmp_path / "renamed.safetensors", base=sdxl[1], dialect="Kohya")
    assert "lora_unet_output_blocks_1_1_proj_in.alpha" in load_file(renamed)


@pytest.mark.parametrize(("prefix", "block"), [("te", "middle_block.1"), ("te1", "mid_block")])
def test_a_text_encoder_keeps_its_prefix(tmp_path, prefix, block):
    tensors = kohya_parts(f"lora_{prefix}_text_model.encoder.layers.0.mlp.fc1", (4, 4), 2, 1.0)
    tensors |= kohya_parts(f"lora_unet_{block}.proj_in", (4, 4), 2, 1.0)
    save_file(tensors, file := tmp_path / "x.safetensors")
    assert load_file(ws.convert(file, tmp_path / "out.safetensors")).keys() == tensors.keys()


def test_an_alpha_of_zero_is_refused(tmp_path):
    save_file(kohya_parts("lora_unet_conv_in", (4, 4), 2, 0.0), file := tmp_path / "x.safetensors")
    with pytest.raises(InputError, match=r"x\.safetensors: The alpha of lora_unet_conv_in is 0"):
        ws.convert(file, tmp_path / "out")


def single_file(weights):
    """As SDXL is published. Its second text encoder is OpenCLIP's, with fused attention."""
    tensors = {UNET + original(n[5:]): x for n, x in weights.items() if n.startswith("unet/")}
    layer = "conditioner.embedders.1.model.transformer.resblocks.0"
    for name, tensor in weights.items():
        component, _, inner = name.replace("text_model.", "").partition("/")
        if component == "text_encoder":
            tensors[f"conditioner.embedders.0.transformer.text_model.{inner}"] = tensor
    second = "text_encoder_2/text_model.encoder.layers.0"
    thirds = [weights[f"{second}.self_attn.{x}_proj.weight"] for x in "qkv"]
    return tensors | {
        f"{layer}.attn.in_proj_weight": torch.cat(thirds),
        f"{layer}.attn.out_proj.weight": weights[f"{second}.self_attn.out_proj.weight"],
        f"{layer}.mlp.c_fc.weight": weights[f"{second}.mlp.fc1.weight"],
        f"{layer}.mlp.c_proj.weight": weights[f"{second}.mlp.fc2.weight"],
    }


def test_both_sets_of_names_on_a_single_file(sdxl, kohya, tmp_path):
    (pipeline, folder), (file, expected) = sdxl, kohya
    tensors = single_file(ws.load(folder).state_dict())
    unet = convert_ldm_unet_checkpoint(dict(tensors), pipeline.unet.config)
    assert_same(unet, pipeline.unet.state_dict())  # so the test's own names are right
    save_file(tensors, base := tmp_path / "sdxl.safetensors")
    for adapter in file, ws.convert(file, tmp_path / "other", dialect="diffusers"):
        assert_same(ws.load(f"{base}+{adapter}").state_dict(), single_file(expected))
    with pytest.raises(InputError, match="no place for text_encoder"):
        ws.load(f"{folder}/unet+{file}")


def moved(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn(parameter.shape)
    return model


def test_alphas_in_the_header_of_diffusers(sdxl, tmp_path):
    pipeline, folder = sdxl
    config = peft.LoraConfig(
        r=2, lora_alpha=5, alpha_pattern={"to_v": 1}, target_modules=["to_q", "to_v", "conv1"]
    )
    unet = copy.deepcopy(pipeline.unet)
    unet.add_adapter(config)
    layers = peft.get_peft_model_state_dict(moved(unet))
    pipeline.save_lora_weights(tmp_path, layers, unet_lora_adapter_metadata=config.to_dict())
    expected = fused(pipeline, tmp_path)
    assert_same(ws.load(f"{folder}+{tmp_path}").state_dict(), expected)
    out = ws.convert(tmp_path, tmp_path.parent / "as-peft", dialect="peft")
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(pipeline.unet), out).merge_and_unload()
    assert_same(merged.state_dict(), {n[5:]: x for n, x in expected.items() if n[:5] == "unet/"})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (peft.LoraConfig, {"use_dora": True}),
        (peft.LoHaConfig, {"alpha": 3}),
        (peft.LoHaConfig, {"alpha": 3, "use_effective_conv2d": True}),
        (peft.LoKrConfig, {"alpha": 3, "r": 1}),
        (peft.LoKrConfig, {"alpha": 3, "r": 1, "use_effective_conv2d": True}),
        (peft.LoKrConfig, {"alpha": 3, "r": 8}),
    ],
)
def test_convolutions(sdxl, tmp_path, kind, options):
    pipeline, folder = sdxl
    targets = r"mid_block.*\.(conv1|proj_in|to_k)"
    config = kind(**{"r": 2, "target_modules": targets, **options})
    wrapped = moved(peft.get_peft_model(copy.deepcopy(pipeline.unet), config))
    wrapped.save_pretrained(tmp_path / "lora")
    expected = wrapped.merge_and_unload().state_dict()
    file = ws.convert(tmp_path / "lora", tmp_path / "x.safetensors", dialect="kohya")
    for adapter in tmp_path / "lora", file:
        model = ws.load(f"{folder}+{adapter}").select("unet/mid_block.*").state_dict()
        assert_same(model, {name: expected[name[5:]] for name in model})


def test_whole_tensors_of_a_denoiser_go_to_its_component(sdxl, tmp_path):
    pipeline, folder = sdxl
    config = peft.LoraConfig(r=2, target_modules=["to_k"], modules_to_save=["conv_in"])
    wrapped = moved(peft.get_peft_model(copy.deepcopy(pipeline.unet), config))
    wrapped.save_pretrained(tmp_path)
    expected = wrapped.merge_and_unload().conv_in.weight
    torch.testing.assert_close(
        ws.load(f"{folder}+{tmp_path}")["unet/conv_in.weight"].torch(), expected
    )


def test_forms_that_only_lycoris_has(tmp_path):
    weight, bias, norm = torch.randn(6, 4, 3, 3), torch.randn(6), torch.randn(6)
    base = {"my_conv.weight": weight, "my_conv.bias": bias, "a.b.weight": weight, "n.weight": norm}
    save_file({name: x.clone() for name, x in base.items()}, tmp_path / "base.safetensors")
    down, core, up = torch.randn(2, 4, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(6, 2, 1, 1)
    pair = {"lora_down.weight": down, "lora_mid.weight": core, "lora_up.weight": up}
    lengths = torch.rand(1, 4, 1, 1)
    modules = {
        "my_conv": pair | {"alpha": torch.tensor(1.0), "diff_b": bias},
        "a_b": pair | {"dora_scale": lengths},
        "n": {"w_norm": norm},
    }
    tensors = {f"lycoris_{m}.{n}": x.clone() for m in modules for n, x in modules[m].items()}
    save_file(tensors, file := tmp_path / "x.safetensors")
    delta = torch.einsum("oi,ijkl,jp->opkl", up.squeeze(), core, down.squeeze())
    total = weight + delta
    expected = {
        "my_conv.weight": weight + delta / 2,
        "my_conv.bias": 2 * bias,
        "a.b.weight": total * lengths / total.square().sum((0, 2, 3), keepdim=True).sqrt(),
        "n.weight": 2 * norm,
    }
    again = ws.convert(file, tmp_path / "again.safetensors")
    assert all(key.startswith("lycoris_") for key in load_file(again))
    for adapter in file, again:
        assert_same(ws.load(f"{tmp_path}/base.safetensors+{adapter}").state_dict(), expected)


def test_flux_fuses_layers_that_diffusers_keeps_apart(tmp_path):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": [2, 2, 4]}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=16, pooled_projection_dim=16, **sizes
    )
    model.save_pretrained(tmp_path / "base")
    shapes = {"attn.qkv": (48, 16), "attn.proj": (16, 16), "mlp.0": (64, 16), "mlp.2": (16, 64)}
    shapes["mod.lin"] = 96, 16
    shapes = {f"double_blocks.0.{x}_{n}": s for x in ("img", "txt") for n, s in shapes.items()}
    shapes |= {"single_blocks.0.linear2": (16, 80), "single_blocks.0.modulation.lin": (48, 16)}
    tensors = {}
    for name, shape in shapes.items():
        tensors |= kohya_parts(f"lora_unet_{name}", shape, 2, 1.0)
    model.load_lora_adapter(diffusers.FluxPipeline.lora_state_dict(dict(tensors)))
    model.fuse_lora()
    model.unload_lora()
    expected = model.state_dict()
    # diffusers splits this layer at the real model's sizes only.
    tensors |= (parts := kohya_parts("lora_unet_single_blocks.0.linear1", (112, 16), 2, 2.0))
    down, up, _ = parts.values()
    layers = "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"
    names = [f"single_transformer_blocks.0.{layer}.weight" for layer in layers]
    for name, rows in zip(names, (up @ down).split([16, 16, 16, 64]), strict=True):
        expected[name] += rows
    save_file(tensors, file := tmp_path / "x.safetensors")
    other = ws.convert(file, tmp_path / "other.safetensors", dialect="diffusers")
    single = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    single["single_blocks.0.linear1.weight"] = torch.zeros(112, 16)
    save_file(single, tmp_path / "flux.safetensors")
    for adapter in file, other:
        assert_same(ws.load(f"{tmp_path}/base+{adapter}").state_dict(), expected)
        weight = ws.load(f"{tmp_path}/flux.safetensors+{adapter}")["single_blocks.0.linear1.weight"]
        torch.testing.assert_close(weight.torch(), up @ down)
