"""Language models' adapters: what peft writes today, MLX's, and converting between dialects."""

import copy
import json

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tiny
import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.cli import main
from weightsmith.diagnostics.errors import InputError

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote", "ignore::UserWarning:peft"
)

IDS = torch.arange(1, 41).reshape(2, 20)
SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
MIXTURES = {
    "MixtralForCausalLM": {"num_local_experts": 3},
    # Its gate_up_proj is square, so only down_proj shows which way the factors lie.
    "Qwen3MoeForCausalLM": {"num_experts": 3, "moe_intermediate_size": 8, "head_dim": 8},
    "GptOssForCausalLM": {"num_local_experts": 3, "intermediate_size": 16, "head_dim": 8},
    "GraniteMoeForCausalLM": {"num_local_experts": 3},
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
Q = "model.layers.0.self_attn.q_proj"


def trained(model, folder, kind=peft.LoraConfig, **options):
    """Save a base and an adapter whose every trainable tensor has moved."""
    model.save_pretrained(folder / "base")
    config = kind(**{"r": 2, "target_modules": ["q_proj", "o_proj"], **options})
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn(parameter.shape)
    wrapped.save_pretrained(folder / "lora", save_embedding_layers=False)
    return wrapped


def assert_alike(model, other):
    with torch.no_grad():
        logits = [x.eval()(input_ids=IDS).logits for x in (model, other)]
    torch.testing.assert_close(*logits, atol=2e-5, rtol=1e-4)


def baked(folder, adapter="lora"):
    model = ws.load(f"{folder}/base+{folder}/{adapter}")
    return tiny.loaded(model.save(folder / "out", overwrite=True, fsync=False))


def in_peft(folder, adapter):
    return peft.PeftModel.from_pretrained(tiny.loaded(folder / "base"), folder / adapter)


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def mixture(name):
    return tiny.build(name, **{**SIZES, **MIXTURES[name]})


@pytest.mark.parametrize("name", MIXTURES)
def test_target_parameters(tmp_path, name):
    model, router = mixture(name), ["gate.weight", "router.weight"]
    options = {"target_parameters": EXPERTS + router, "rank_pattern": {"experts.down_proj": 3}}
    wrapped = trained(model, tmp_path, **options)
    assert_alike(baked(tmp_path), wrapped)
    ws.convert(tmp_path / "lora", tmp_path / "again")
    assert_alike(in_peft(tmp_path, "again"), wrapped)
    model.save_pretrained(tmp_path / "base", save_original_format=False)  # with fused experts
    assert_alike(baked(tmp_path), wrapped)


def test_experts_in_other_dialects(tmp_path):
    wrapped = trained(mixture("MixtralForCausalLM"), tmp_path, target_parameters=EXPERTS)
    for dialect in "kohya", "mlx":
        with pytest.raises(InputError, match="fused experts"):
            ws.convert(tmp_path / "lora", tmp_path / dialect, dialect=dialect)
        ws.convert(tmp_path / "lora", tmp_path / dialect, dialect=dialect, base=tmp_path / "base")
        assert_alike(baked(tmp_path, dialect), wrapped)
    tensors = load_file(tmp_path / "mlx/adapters.safetensors")
    assert tensors["model.layers.0.block_sparse_moe.switch_mlp.up_proj.lora_b"].shape == (3, 12, 2)
    edit(tmp_path / "lora", r=3, target_modules=["q_proj", "o_proj"], rank_pattern={"[qo]_proj": 2})
    with pytest.raises(InputError, match="2 experts"):
        baked(tmp_path)


def test_experts_that_were_trained_whole(tmp_path):
    wrapped = trained(mixture("Qwen3MoeForCausalLM"), tmp_path, modules_to_save=["experts"])
    assert_alike(baked(tmp_path), wrapped)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "indices", [[7, 3], {"lm_head": [5]}, {"embed_tokens": [7, 3], "lm_head": [4]}], ids=str
)
def test_trainable_tokens(tmp_path, tied, indices):
    model = tiny.llama(num_hidden_layers=1, tie_word_embeddings=tied)
    wrapped = trained(model, tmp_path, trainable_token_indices=indices)
    assert_alike(baked(tmp_path), wrapped)
    ws.convert(tmp_path / "lora", tmp_path / "again")
    assert_alike(in_peft(tmp_path, "again"), wrapped)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (peft.LoHaConfig, {"alpha": 5, "rank_pattern": {"o_proj": 3}}),
        (peft.LoKrConfig, {"alpha": 5, "r": 1, "decompose_both": True}),
        (peft.LoKrConfig, {"alpha": 5, "r": 16}),  # both of its matrices are whole
    ],
)
def test_loha_and_lokr(tmp_path, kind, options):
    wrapped = trained(tiny.llama(num_hidden_layers=1), tmp_path, kind, **options)
    assert_alike(baked(tmp_path), wrapped)
    ws.convert(tmp_path / "lora", tmp_path / "x.safetensors", dialect="kohya")
    assert_alike(baked(tmp_path, "x.safetensors"), wrapped)
    with pytest.raises(InputError, match="only in the kohya dialect"):
        ws.convert(tmp_path / "lora", tmp_path / "x", dialect="mlx")


def test_labels_of_other_trainers_are_passed_over(tmp_path):
    wrapped = trained(tiny.llama(num_hidden_layers=1), tmp_path)
    labels = {"unsloth_fixed": True, "lora_dtype": "bfloat16", "lorap_emb_lr": 1e-6}
    edit(tmp_path / "lora", **labels, lorap_lr_ratio=16, axolotl_version="0.9", notes="mine")
    (tmp_path / "lora/converted.gguf").write_bytes(b"GGUF")  # and so is a copy for llama.cpp
    assert_alike(baked(tmp_path), wrapped)
    edit(tmp_path / "lora", use_mora=True)
    with pytest.raises(InputError, match="use_mora"):
        baked(tmp_path)


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
@pytest.mark.parametrize("dialect", ["peft", "kohya", "diffusers", "mlx"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"o_proj": 3}},
        {"use_dora": True, "lora_alpha": 3},
    ],
    ids=["mixed", "dora"],
)
def test_there_and_back_without_a_base(tmp_path, dialect, suffix, options):
    wrapped = trained(tiny.llama(num_hidden_layers=1), tmp_path, **options)
    ws.convert(tmp_path / "lora", tmp_path / f"x{suffix}", dialect=dialect, fsync=False)
    assert_alike(baked(tmp_path, f"x{suffix}"), wrapped)
    ws.convert(tmp_path / f"x{suffix}", tmp_path / "back", dialect="peft", fsync=False)
    assert_alike(in_peft(tmp_path, "back"), wrapped)


def test_unknown_underscores_need_the_base(tmp_path, capsys):
    model = tiny.build("GPT2LMHeadModel", vocab_size=48, n_embd=16, n_layer=1, n_head=2)
    wrapped = trained(model, tmp_path, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    file = ws.convert(tmp_path / "lora", tmp_path / "x.safetensors", dialect="kohya")
    command = ["convert", str(file), str(tmp_path / "back"), "--dialect", "peft"]
    assert main(command) == 2
    assert "--base" in capsys.readouterr().err
    assert main([*command, "--base", str(tmp_path / "base")]) == 0
    assert_alike(in_peft(tmp_path, "back"), wrapped)
    with pytest.raises(InputError, match="MLX's name"):
        ws.convert(tmp_path / "lora", tmp_path / "mlx", dialect="mlx")


@pytest.mark.parametrize("dialect", ["kohya", "diffusers", "mlx"])
def test_whole_tensors_are_never_dropped(tmp_path, dialect):
    trained(tiny.llama(num_hidden_layers=1), tmp_path, modules_to_save=["lm_head"])
    with pytest.raises(InputError, match=r"replaces lm_head\.weight"):
        ws.convert(tmp_path / "lora", tmp_path / "x", dialect=dialect)
    assert not (tmp_path / "x").exists()


def mlx_folder(folder, tensors, kind="lora"):
    folder.mkdir()
    parameters = {"rank": 2, "scale": 20.0, "dropout": 0.0}
    config = {"fine_tune_type": kind, "model": str(folder.parent / "base"), "iters": 100}
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"lora_parameters": parameters})
    )
    save_file(tensors, folder / "adapters.safetensors")


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_gives_what_its_fuse_does(tmp_path, kind):
    model = tiny.llama(num_hidden_layers=1, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    tensors = {}
    for module in Q, "model.layers.0.mlp.up_proj", "model.embed_tokens":
        weight = model.get_submodule(module).weight.data
        is_linear = "embed" not in module
        inputs, outputs = weight.T.shape if is_linear else weight.shape
        a, b = 0.05 * torch.randn(inputs, 2), 0.05 * torch.randn(2, outputs)
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
        weight += 20 * ((a @ b).T if is_linear else a @ b)
        if kind == "dora":
            tensors[f"{module}.m"] = lengths = torch.rand(len(weight))
            weight *= (lengths / weight.norm(dim=1))[:, None]
    mlx_folder(tmp_path / "lora", tensors, kind)
    assert_alike(baked(tmp_path), model)
    assert ws.load(tmp_path / "lora").config["tie_word_embeddings"]
    ws.convert(tmp_path / "lora", tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/adapters.safetensors"), tensors)
    config = json.loads((tmp_path / "again/adapter_config.json").read_text())
    keys = ["mlp.up_proj", "model.embed_tokens", "self_attn.q_proj"]
    assert config["lora_parameters"] == {"rank": 2, "scale": 20, "dropout": 0, "keys": keys}
    with pytest.raises(InputError, match="tied head"):
        ws.convert(tmp_path / "lora", tmp_path / "x", dialect="kohya")


def test_files_of_one_mlx_run_are_different_adapters(tmp_path):
    tiny.llama(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    width = tiny.LLAMA["hidden_size"]
    a, b = torch.ones(width, 2), torch.ones(2, width)
    mlx_folder(tmp_path / "lora", {f"{Q}.lora_a": a, f"{Q}.lora_b": b})
    early = tmp_path / "lora/0000100_adapters.safetensors"
    save_file({f"{Q}.lora_a": a, f"{Q}.lora_b": -b}, early)
    mean = ws.merge("linear", [str(early), str(tmp_path / "lora")], weight=1)
    base = ws.load(tmp_path / "base")
    torch.testing.assert_close(mean[f"{Q}.weight"].torch(), base[f"{Q}.weight"].torch())
    (tmp_path / "lora/adapter_config.json").unlink()
    with pytest.raises(InputError, match="MLX's, and needs the adapter_config"):
        ws.load(f"{tmp_path}/base+{early}")


def test_header_is_kept_and_a_file_on_the_hub_is_read(tmp_path):
    tiny.llama(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    width, key = tiny.LLAMA["hidden_size"], "lora_unet_" + Q.replace(".", "_")
    down, up = torch.randn(2, width), torch.randn(width, 2)
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1)}
    (tmp_path / "repo").mkdir()
    header = {"ss_output_name": "mine", "sshs_model_hash": "0a"}
    file = tmp_path / "repo/mine.safetensors"
    save_file({f"{key}.{name}": x for name, x in tensors.items()}, file, header)
    expected = ws.load(tmp_path / "base")[f"{Q}.weight"].torch() + up @ down / 2
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/lora", tmp_path / "repo")
        for name in "owner/lora", "owner/lora/mine.safetensors":
            weight = ws.load(f"{tmp_path}/base+{name}")[f"{Q}.weight"]
            torch.testing.assert_close(weight.torch(), expected)
        out = ws.convert("owner/lora", tmp_path / "x", dialect="peft")
    with safe_open(out / "adapter_model.safetensors", "pt") as stored:
        assert stored.metadata() == {"ss_output_name": "mine", "format": "pt"}
    with pytest.raises(InputError, match=r"write BASE\+"):
        ws.load(file)
