"""Diffusion models, checked with diffusers' own classes."""

import copy
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.cli import main
from weightsmith.diagnostics.errors import (
    InputError,
    WeightsmithError,
    WeightsmithNote,
    WeightsmithWarning,
)
from weightsmith.publishing.api import push

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

WEIGHTS = "diffusion_pytorch_model.safetensors"
UNET = "model.diffusion_model."


def vae():
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, sample_size=8)


def unet_pipeline(folder):
    tokens = ["<|startoftext|>", "<|endoftext|>", "a", "b", "a</w>", "b</w>"]
    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(
        vocab_size=6, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes
    )
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=[8, 16],
            layers_per_block=1,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            cross_attention_dim=16,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        vae=vae(),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=8),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def flux_pipeline(folder):
    other = unet_pipeline(folder)
    t5 = transformers.T5Config(vocab_size=6, d_model=16, d_ff=16, d_kv=4, num_layers=1, num_heads=2)
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=3,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=16,
            pooled_projection_dim=16,
            axes_dims_rope=[2, 2, 4],
        ),
        vae=diffusers.AutoencoderKL.from_config(other.vae.config, shift_factor=0.1),
        text_encoder=other.text_encoder,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=other.tokenizer,
        tokenizer_2=other.tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def parameters(pipeline):
    modules = {n: x for n, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}
    return {f"{n}/{key}": x for n, part in modules.items() for key, x in part.named_parameters()}


def family(build, folder):
    torch.manual_seed(0)
    base = build(folder)
    for name in "ab":
        tuned = copy.deepcopy(base)
        for parameter in parameters(tuned).values():
            parameter.data += 0.003 * torch.randn_like(parameter)
        tuned.save_pretrained(folder / name)
    return folder / "a", folder / "b"


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    builders = {"unet": unet_pipeline, "flux": flux_pipeline}
    return {name: family(x, tmp_path_factory.mktemp(name)) for name, x in builders.items()}


@pytest.fixture
def pair(pipelines, tmp_path):
    """Copies, which a test may change."""
    return [shutil.copytree(path, tmp_path / path.name) for path in pipelines["unet"]]


def loaded(folder, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def picture(pipeline):
    noise = torch.Generator().manual_seed(0)
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline("a b", generator=noise, **options).images


def merge(a, b, weights=(0.25, 0.75), **keys):
    models = [
        {"model": str(model), "parameters": {"weight": weight}}
        for model, weight in zip((a, b), weights, strict=True)
    ]
    return ws.merge({"merge_method": "linear", "models": models, **keys})


def mixed(a, b):
    """The same merge, of the live modules."""
    ours, theirs = loaded(a), parameters(loaded(b))
    for name, parameter in parameters(ours).items():
        parameter.data = 0.25 * parameter.data + 0.75 * theirs[name].data
    return ours


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("kind", "shard_size"), [("unet", "5GB"), ("flux", "6KB")])
def test_a_merged_pipeline_draws_what_the_mixed_modules_draw(pipelines, tmp_path, kind, shard_size):
    out = merge(*pipelines[kind]).save(tmp_path / "out", shard_size=shard_size)
    ours, theirs = loaded(out), mixed(*pipelines[kind])
    torch.testing.assert_close(parameters(ours), parameters(theirs))
    torch.testing.assert_close(picture(ours), picture(theirs), atol=1e-4, rtol=0)
    assert "library_name: diffusers" in (out / "README.md").read_text()
    assert (out / f"transformer/{WEIGHTS}.index.json").exists() == (kind == "flux")
    torch.testing.assert_close(ws.load(out).state_dict(), merge(*pipelines[kind]).state_dict())


def test_variants_shards_and_pickles_are_read(pair, tmp_path):
    a, b = tmp_path / "half", tmp_path / "pickled"
    loaded(pair[0]).to(torch.float16).save_pretrained(a, variant="fp16", max_shard_size="20KB")
    loaded(pair[1]).save_pretrained(b, safe_serialization=False)
    out = merge(a, b, dtype="bfloat16").save(tmp_path / "out")
    torch.testing.assert_close(
        parameters(loaded(out, torch_dtype=torch.float32)),
        parameters(mixed(*pair)),
        atol=0.01,
        rtol=0.01,
    )
    assert {x.dtype for x in load_file(out / "unet" / WEIGHTS).values()} == {torch.bfloat16}
    assert json.loads((out / "text_encoder/config.json").read_text())["dtype"] == "bfloat16"
    assert not [file for file in out.rglob("*.json") if str(tmp_path) in file.read_text()]


def test_the_manuals_recipe(pipelines, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/diffusion.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("blend.yml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for name, source in zip(["photo", "paint"], pipelines["unet"], strict=True):
        shutil.copytree(source, f"pipelines/{name}")
    assert main(["merge", "blend.yml", "pipelines/blend"]) == 0
    photo, paint, blend = (
        parameters(loaded(f"pipelines/{x}")) for x in ("photo", "paint", "blend")
    )
    for name, tensor in blend.items():
        share = {"unet": 0.75, "text_encoder": 0.5, "vae": 0.0}[name.partition("/")[0]]
        torch.testing.assert_close(tensor, torch.lerp(photo[name], paint[name], share))


def test_each_component_keeps_its_type(pair, tmp_path):
    for folder in pair:
        loaded(folder).text_encoder.half().save_pretrained(folder / "text_encoder")
    out = merge(*pair).save(tmp_path / "out")
    assert ws.load(out / "text_encoder").config["dtype"] == "float16"
    assert [str(ws.load(out / x).dtype) for x in ("text_encoder", "vae")] == ["float16", "float32"]


def test_one_component_is_a_model_of_its_own(pair, tmp_path):
    out = merge(pair[0] / "unet", pair[1] / "unet" / WEIGHTS).save(tmp_path / "out")
    unet = diffusers.UNet2DConditionModel.from_pretrained(out)
    torch.testing.assert_close(unet.state_dict(), mixed(*pair).unet.state_dict())
    edit(pair[1] / "unet/config.json", attention_head_dim=4)
    with pytest.raises(InputError, match="attention_head_dim is 2 and 4"):
        merge(pair[0] / "unet", pair[1] / "unet")


def test_filters_rules_and_gradients_name_components(pipelines, tmp_path):
    a, b = pipelines["flux"]
    weight = [{"filter": "transformer/transformer_blocks", "value": [0, 1]}, {"value": 0}]
    rules = [{"filter": "vae/", "use": str(b)}, {"filter": "text_encoder_2/", "use": "drop"}]
    out = merge(a, b, (1, weight), tensors=rules).save(tmp_path / "out")
    ours, theirs = parameters(loaded(a)), parameters(loaded(b))
    result = parameters(loaded(out, text_encoder_2=None))
    assert not (out / "text_encoder_2").exists()
    for name, tensor in result.items():
        share = float(name.startswith("vae/"))
        if name.startswith("transformer/transformer_blocks"):
            weight = int(name.split(".")[1]) / 3  # the single block is the fourth
            share = weight / (1 + weight)
        torch.testing.assert_close(tensor, torch.lerp(ours[name], theirs[name], share))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("scheduler/scheduler_config.json", "prediction_type", "v_prediction"),
        ("scheduler/scheduler_config.json", "rescale_betas_zero_snr", True),
        ("vae/config.json", "scaling_factor", 0.13),
        ("unet/config.json", "act_fn", "mish"),
        ("text_encoder/config.json", "hidden_act", "gelu"),
    ],
)
def test_other_settings_are_refused_until_one_is_chosen(pair, tmp_path, file, key, value):
    edit(pair[1] / file, **{key: value})
    for combine in merge, lambda a, b: ws.load(a) + ws.load(b):
        with pytest.raises(InputError, match=f"{file.partition('/')[0]}/{key} is .* and .?{value}"):
            combine(*pair)
    out = merge(*pair, config_from=str(pair[1])).save(tmp_path / "out")
    assert json.loads((out / file).read_text())[key] == value


def test_other_tokens_are_refused(pair):
    file = pair[1] / "tokenizer/tokenizer.json"
    file.write_text(file.read_text().replace('"b</w>"', '"c</w>"'))
    with pytest.raises(InputError, match="tokenizer/token 5 is 'b</w>' and 'c</w>'"):
        merge(*pair)


def test_old_names_and_another_sampler_are_no_obstacle(pair, tmp_path):
    expected = parameters(mixed(*pair))
    diffusers.EulerDiscreteScheduler().save_pretrained(pair[1] / "scheduler")
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = load_file(file := pair[0] / "vae" / WEIGHTS)
    for new, spelling in old.items():
        tensors = {name.replace(new, spelling): x.clone() for name, x in tensors.items()}
    save_file(tensors, file)
    tensors = load_file(file := pair[1] / "text_encoder/model.safetensors")
    tensors = {f"text_model.{n.removeprefix('text_model.')}": x.clone() for n, x in tensors.items()}
    save_file(tensors | {"text_model.embeddings.position_ids": torch.arange(77)[None]}, file)
    torch.testing.assert_close(parameters(loaded(merge(*pair).save(tmp_path / "out"))), expected)


def test_a_component_that_one_lacks_comes_from_the_other(pair, tmp_path):
    shutil.rmtree(pair[0] / "vae")
    with pytest.raises(InputError, match="lists vae, but that subfolder is missing"):
        ws.load(pair[0])
    edit(pair[0] / "model_index.json", vae=[None, None])
    with pytest.warns(WeightsmithWarning, match="lacks some tensors, so they are copied"):
        out = merge(*pair).save(tmp_path / "out")
    torch.testing.assert_close(loaded(out).vae.state_dict(), loaded(pair[1]).vae.state_dict())


def test_a_damaged_pipeline_is_refused_by_name(pair, tmp_path):
    with pytest.raises(InputError, match="needs more than one file"):
        ws.load(pair[0]).save(tmp_path / "x.safetensors")
    with pytest.raises(InputError, match="belong to none of its components"):
        ws.load(pair[0]).rename("vae/*", "other/*").save(tmp_path / "out")
    tensors = load_file(file := pair[1] / "vae" / WEIGHTS)
    save_file({n: x.clone() for n, x in tensors.items() if n != "quant_conv.weight"}, file)
    with pytest.raises(InputError, match=r"damaged.*vae/quant_conv\.weight"):
        merge(*pair)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"b/vae/{WEIGHTS}"):
        ws.load(pair[1])
    file.unlink()
    with pytest.raises(InputError, match="b/vae is a AutoencoderKL, but has no weights"):
        ws.load(pair[1])


def test_any_index_is_read_or_refused(pair):
    names = st.sampled_from(["unet", "vae", "scheduler", "..", "../b/unet", "", "_class_name"])
    leaves = st.none() | st.integers() | names | st.just("diffusers")

    @given(st.dictionaries(names, leaves | st.lists(leaves, max_size=3)))
    def check(index):
        (pair[0] / "model_index.json").write_text(json.dumps(index))
        with suppress(InputError):
            assert {name.partition("/")[0] for name in ws.load(pair[0])} <= {"unet", "vae"}

    check()


def test_overwriting_replaces_a_pipeline_and_spares_other_files(pair, tmp_path):
    out = merge(*pair).save(tmp_path / "out", shard_size="20KB")
    merge(*pair).save(out, overwrite=True)
    assert sorted(file.name for file in (out / "unet").iterdir()) == ["config.json", WEIGHTS]
    (out / "unet/notes.txt").write_text("mine")
    with pytest.raises(WeightsmithError, match=r"unet/notes\.txt"):
        merge(*pair).save(out, overwrite=True)


def test_the_hub_gives_only_what_is_used_and_takes_a_pipeline(pair, tmp_path):
    for name in "all.ckpt", "unet/model.onnx", "unet/diffusion_pytorch_model.fp16.safetensors":
        (pair[0] / name).write_bytes(b"unused")
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/a", pair[0])
        out = merge("owner/a", pair[1]).save(tmp_path / "out", shard_size="20KB")
        assert not [x for x in hub.downloads if hub.files("owner/a")[x] == b"unused"]
        hub.log_in()
        push(out, "owner/out")
        torch.testing.assert_close(ws.load("owner/out").state_dict(), ws.load(out).state_dict())
        push(pair[1], "owner/out")
        assert not [name for name in hub.files("owner/out") if "-of-" in name or ".index" in name]
        hub.go_offline()
        merge("owner/a", pair[1]).save(tmp_path / "offline")
    torch.testing.assert_close(parameters(loaded(tmp_path / "offline")), parameters(mixed(*pair)))


def original_layout(unet):
    """The tiny UNet's tensors, under the names of Stable Diffusion's own code."""
    blocks = {
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "conv_in": "input_blocks.0.0",
        "down_blocks.0.resnets.0": "input_blocks.1.0",
        "down_blocks.0.attentions.0": "input_blocks.1.1",
        "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        "down_blocks.1.resnets.0": "input_blocks.3.0",
        "mid_block.resnets.0": "middle_block.0",
        "mid_block.attentions.0": "middle_block.1",
        "mid_block.resnets.1": "middle_block.2",
        "up_blocks.0.upsamplers.0": "output_blocks.1.1",
        **{f"up_blocks.{n // 2}.resnets.{n % 2}": f"output_blocks.{n}.0" for n in range(4)},
        **{f"up_blocks.1.attentions.{n}": f"output_blocks.{n + 2}.1" for n in range(2)},
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
    }
    in_resnet = {
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
    }
    tensors = {}
    for name, tensor in unet.state_dict().items():
        block = next(block for block in blocks if name.startswith(f"{block}."))
        first, dot, rest = name.removeprefix(f"{block}.").partition(".")
        if "resnets" in block:
            first = in_resnet[first]
        tensors[f"{UNET}{blocks[block]}.{first}{dot}{rest}"] = tensor.clone()
    return tensors


POSITIONS = "cond_stage_model.transformer.text_model.embeddings.position_ids"
SCHEDULE = torch.cumprod(1 - torch.linspace(0.00085, 0.012, 1000), 0)


@pytest.fixture
def singles(pipelines):
    result = []
    for folder in pipelines["unet"]:
        pipeline = loaded(folder)
        tensors = original_layout(pipeline.unet)
        for name, tensor in pipeline.vae.state_dict().items():
            tensors[f"first_stage_model.{name}"] = tensor.clone()
        result.append(tensors | {POSITIONS: torch.arange(77)[None], "alphas_cumprod": SCHEDULE})
    return result


def with_ema(tensors):
    names = [name for name in tensors if name.startswith(UNET)]
    ema = {"model_ema." + n.removeprefix("model.").replace(".", ""): 2 * tensors[n] for n in names}
    counters = {"model_ema.decay": torch.tensor(0.999), "model_ema.num_updates": torch.tensor(7)}
    return tensors | ema | counters


def merge_files(folder, a, b, **keys):
    callbacks = {torch.nn.Identity: {"best": torch.tensor(0.1)}}  # Lightning keyed them by class
    torch.save({"state_dict": a, "global_step": 9, "callbacks": callbacks}, folder / "a.ckpt")
    save_file(b, folder / "b.safetensors")
    merged = merge(folder / "a.ckpt", folder / "b.safetensors", **keys)
    return merged.save(folder / "out.safetensors", overwrite=True)


def test_single_files_merge_into_one_that_diffusers_loads(singles, pipelines, tmp_path):
    a, b = singles
    a = with_ema(a) | {POSITIONS: a[POSITIONS] - 0.001}
    with pytest.warns(WeightsmithNote, match="EMA copies are left out"):
        out = merge_files(tmp_path, a, b | {"alphas_cumprod": SCHEDULE.half()})
    config = {"config": str(pipelines["unet"][0]), "subfolder": "unet", "local_files_only": True}
    unet = diffusers.UNet2DConditionModel.from_single_file(str(out), **config)
    torch.testing.assert_close(unet.state_dict(), mixed(*pipelines["unet"]).unet.state_dict())
    result = load_file(out)
    assert result.keys() == b.keys()
    torch.testing.assert_close(result[POSITIONS], b[POSITIONS])


def test_ema_copies_merge_and_constants_stay_as_they_are(singles, tmp_path):
    a, b = map(with_ema, singles)
    keys = {"weights": (1, 1), "parameters": {"normalize": False}, "dtype": "float16"}
    result = load_file(merge_files(tmp_path, a, b, **keys))
    assert result.keys() == a.keys()
    constants = POSITIONS, "alphas_cumprod", "model_ema.decay", "model_ema.num_updates"
    for name, tensor in result.items():
        expected = a[name] if name in constants else (a[name] + b[name]).half()
        torch.testing.assert_close(tensor, expected)


def test_a_single_file_may_lack_its_vae_but_not_a_part_of_it(singles, tmp_path):
    a, b = singles
    in_vae = [name for name in a if name.startswith("first_stage_model.")]
    with pytest.warns(WeightsmithWarning, match=r"copied from .*b\.safetensors"):
        result = load_file(merge_files(tmp_path, {n: a[n] for n in a if n not in in_vae}, b))
    assert all(torch.equal(result[name], b[name]) for name in in_vae)
    del a["first_stage_model.quant_conv.weight"]
    with pytest.raises(InputError, match="damaged"):
        merge_files(tmp_path, a, b)


@pytest.mark.parametrize(
    "other", [{"v_pred": torch.zeros(0)}, {"alphas_cumprod": SCHEDULE - SCHEDULE[-1]}]
)
def test_single_files_of_another_prediction_or_schedule_are_refused(singles, tmp_path, other):
    a, b = singles
    [(name, tensor)] = other.items()
    with pytest.raises(InputError, match=name):
        merge_files(tmp_path, a, b | other)
    out = merge_files(tmp_path, a, b | other, config_from=str(tmp_path / "b.safetensors"))
    assert torch.equal(load_file(out)[name], tensor)
