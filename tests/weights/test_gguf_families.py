"""Each family computes in llama.cpp what it does in transformers, and reads back as it was."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import gguf_models as models
import llama_cpp
import tiny
import weightsmith as ws
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.gguf.configs import CONFIG_KEY
from weightsmith.weights.gguf.container import read_container

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"


def rope(settings, **more):
    return {"rope_parameters": {"rope_theta": 5000.0, **settings, **more}}


def longrope(pairs, **more):
    short, long = np.linspace(1, 3, pairs).tolist(), np.linspace(2, 9, pairs).tolist()
    settings = {"rope_type": "longrope", "short_factor": short, "long_factor": long, ORIGINAL: 256}
    return {ORIGINAL: 256, **rope(settings, **more)}


def gemma3_rope(full, local):
    local = {"rope_type": "default", "rope_theta": 300.0, **local}
    return {"rope_parameters": {FULL: {"rope_theta": 5e4, **full}, SLIDING: local}}


VARIANTS = {
    **{family: (family, {}) for family in models.FAMILIES},
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", rope({**LLAMA3, ORIGINAL: 8192}) | {"max_position_embeddings": 16384}),
    "other-llama3": ("llama", rope({**LLAMA3, ORIGINAL: 32})),
    "linear": ("llama", rope(LINEAR)),
    "dynamic": ("llama", rope(LINEAR, rope_type="dynamic")),
    "llama-longrope": ("llama", longrope(8)),
    "yarn": ("qwen2", rope(YARN)),
    "yarn-attention": ("qwen3", rope(YARN, attention_factor=1.5)),
    "yarn-mscale": ("smollm3", rope(YARN, mscale=2.0, mscale_all_dim=0.5)),
    "tied-qwen2-moe": ("qwen2_moe", {"tie_word_embeddings": True, "qkv_bias": False}),
    "tied-qwen3-moe": ("qwen3_moe", {"tie_word_embeddings": True, "head_dim": 32, **rope(YARN)}),
    "gemma2-scalar": (
        "gemma2",
        {
            "query_pre_attn_scalar": 20,
            "layer_types": [FULL, FULL],
            **rope({"rope_type": "default"}),
        },
    ),
    "gemma3-scalar": (
        "gemma3",
        {"query_pre_attn_scalar": 20, "tie_word_embeddings": False, "final_logit_softcapping": 4.0},
    ),
    "gemma3-linear": (
        "gemma3",
        {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], **gemma3_rope(LINEAR, {})},
    ),
    "gemma3-no-window": ("gemma3", {"num_hidden_layers": 2, "layer_types": [FULL, FULL]}),
    "longrope": ("phi3", longrope(8)),
    "partial-longrope": (
        "phi3",
        longrope(6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
    ),
    "granite-biases": (
        "granite",
        {"attention_bias": True, "mlp_bias": True, **rope({**LLAMA3, ORIGINAL: 32})},
    ),
    "granite4-experts": (
        "granite4",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
    ),
}


def without_kept_config(path):
    """The file as another converter would write it, with GGUF's own keys alone."""
    other = path.with_name("other.gguf")
    other.write_bytes(path.read_bytes().replace(CONFIG_KEY.encode(), b"x" * len(CONFIG_KEY)))
    return other


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_and_the_file_reads_back(variant, tmp_path):
    family, changes = VARIANTS[variant]
    source = models.saved(family, tmp_path / "model", **changes)
    expected = models.logits(models.loaded(source))
    path = ws.load(source).save(tmp_path / "model.gguf", fsync=False)
    # llama.cpp takes Gemma's GELU from a table of 16-bit numbers.
    bound = 2e-2 if family.startswith("gemma") else 1e-3
    assert models.error(llama_cpp.logits(path, models.IDS), expected) < bound

    for file in path, without_kept_config(path):
        back = ws.load(file).save(tmp_path / f"{file.stem}-back", fsync=False)
        assert models.error(models.logits(models.loaded(back)), expected) < 1e-3
    original, read = ws.load(source), ws.load(path)
    assert read.config["model_type"] == original.config["model_type"]
    assert read.keys() - {"lm_head.weight"} == original.keys() - {"lm_head.weight"}
    for name, tensor in original.items():
        np.testing.assert_allclose(read[name].numpy(), tensor.numpy(), atol=3e-7)


def test_longrope_past_the_original_context(tmp_path):
    source = models.saved("phi3", tmp_path / "model", **longrope(8))
    path, ids = ws.load(source).save(tmp_path / "model.gguf"), models.IDS * 7
    assert (
        models.error(llama_cpp.logits(path, ids), models.logits(models.loaded(source), ids)) < 2e-3
    )


def test_the_depth_by_which_llama_cpp_knows_the_largest_gemma(tmp_path):
    source = models.saved("gemma2", tmp_path / "model", num_hidden_layers=46)
    path = ws.load(source).save(tmp_path / "model.gguf")
    expected = models.logits(models.loaded(source))
    assert models.error(llama_cpp.logits(path, models.IDS), expected) < 5e-2


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe"])
def test_fused_experts_give_the_same_file(family, tmp_path):
    model = models.build(family)
    source = models.saved(family, tmp_path / "published", model)
    fused = models.saved(family, tmp_path / "fused", model)
    model.save_pretrained(fused, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in ws.load(fused))
    first, second = (ws.load(x).save(x / "x" / "m.gguf", quantize="Q8_0") for x in (source, fused))
    assert first.read_bytes() == second.read_bytes()


def test_the_text_part_of_multimodal_gemma3(tmp_path):
    text = models.build("gemma3").config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = tiny.tuned(transformers.Gemma3ForConditionalGeneration(config).eval(), 0, 0.15)
    source = models.saved("gemma3", tmp_path / "model", model)
    with pytest.warns(ws.WeightsmithWarning, match="cannot take images"):
        path = ws.load(source).save(tmp_path / "model.gguf")
    assert models.error(llama_cpp.logits(path, models.IDS), models.logits(model)) < 2e-2
    assert ws.load(path).config["model_type"] == "gemma3_text"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {}),
        ("phi3", {}),
        ("gemma3", {"num_hidden_layers": 2, **gemma3_rope(LINEAR, {})}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_a_window_that_llama_cpp_lacks_becomes_the_context_length(family, changes, tmp_path):
    source = models.saved(family, tmp_path / "model", sliding_window=20, **changes)
    with pytest.warns(ws.WeightsmithWarning, match="sliding window of 20 tokens"):
        path = ws.load(source).save(tmp_path / "model.gguf")
    metadata = read_container(LocalFile(path)).metadata
    assert metadata[metadata["general.architecture"] + ".context_length"] == 20
    found, expected = llama_cpp.logits(path, models.IDS), models.logits(models.loaded(source))
    assert models.error(found[:20], expected[:20]) < 2e-2 < models.error(found[20:], expected[20:])
    assert ws.load(path).config["max_position_embeddings"] == 512


def test_configs_of_transformers_4(tmp_path):
    source = models.saved("gemma3", tmp_path / "model", num_hidden_layers=3)
    config = tiny.config_in(source)
    for key in "rope_parameters", "layer_types", "_sliding_window_pattern", "rms_norm_eps":
        config.pop(key, None)
    config |= {"rope_scaling": LINEAR, "rope_local_base_freq": 200, "sliding_window_pattern": 3}
    (source / "config.json").write_text(json.dumps(config))
    path = ws.load(source).save(tmp_path / "model.gguf")
    expected = models.logits(models.loaded(source))
    assert models.error(llama_cpp.logits(path, models.IDS), expected) < 2e-2


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gpt_neox"}, "model_type is 'gpt_neox'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "no place in GGUF for model.layers.1"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers should be"),
        ("llama", {"num_key_value_heads": 4}, "do not fit model.layers.0.self_attn.k_proj"),
        ("llama", {"hidden_size": None}, "lacks the setting hidden_size"),
        ("llama", rope(YARN, beta_fast=16), "beta_fast"),
        ("llama", rope(YARN, truncate=False), "truncate"),
        ("qwen2", rope(LLAMA3), "rope_type is 'llama3'"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", gemma3_rope(LINEAR, LINEAR), "sliding layers"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
    ],
)
def test_settings_that_llama_cpp_would_not_follow_are_refused(family, changes, named, tmp_path):
    source = models.saved(family, tmp_path / "model")
    (source / "config.json").write_text(json.dumps(tiny.config_in(source) | changes))
    with pytest.raises(ws.InputError, match=named):
        ws.load(source).save(tmp_path / "model.gguf")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma2", {"tie_word_embeddings": False}, "lm_head.weight differs"),
        ("qwen3", {"attention_bias": True}, r"no place in GGUF for \S+bias"),
    ],
)
def test_tensors_that_llama_cpp_would_not_use_are_refused(family, changes, named, tmp_path):
    source = models.saved(family, tmp_path / "model", **changes)
    with pytest.raises(ws.InputError, match=named):
        ws.load(source).save(tmp_path / "model.gguf")


def test_a_model_needs_its_config_and_its_tokenizer(tmp_path):
    model = models.build("llama")
    with pytest.raises(ws.InputError, match=r"no config\.json"):
        ws.load(model.state_dict()).save(tmp_path / "model.gguf")
    with pytest.raises(ws.InputError, match="tokenizer"):
        ws.load(tiny.saved(model, tmp_path / "model")).save(tmp_path / "model.gguf")


def test_a_merge_streams_to_the_same_weights_and_names_no_local_path(tmp_path):
    base = models.build("llama").to(torch.bfloat16)
    base.config.origin = str(tmp_path / "private")
    inputs = [
        models.saved("llama", tmp_path / f"m{seed}", tiny.tuned(base, seed)) for seed in range(3)
    ]
    merged = ws.merge("ties", inputs[1:], base=inputs[0], density=0.5)
    direct = merged.save(tmp_path / "direct" / "m.gguf", quantize="Q4_0")
    later = ws.load(merged.save(tmp_path / "folder")).save(tmp_path / "m.gguf", quantize="Q4_0")
    assert direct.read_bytes() == later.read_bytes()
    assert tmp_path.name.encode() not in direct.read_bytes()
    assert "FROM ./m.gguf" in (tmp_path / "m.Modelfile").read_text()
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(direct).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.attn_norm.weight"]) == ("Q4_0", "F32")
