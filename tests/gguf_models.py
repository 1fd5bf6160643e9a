"""A tiny model of each family that goes into GGUF, and what transformers computes with it."""

import contextlib

import numpy as np
import torch
import transformers

import tiny
import tiny_tokenizers
import weightsmith as ws

SIZES = {
    "vocab_size": tiny_tokenizers.ROWS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": tiny_tokenizers.BOS,
    "eos_token_id": tiny_tokenizers.EOS,
    "pad_token_id": None,
}
IDS = np.random.default_rng(0).integers(3, 600, 40).tolist()

_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 7}
_GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_GRANITE_4 = {**_GRANITE, "layer_types": ["attention"] * 2, "shared_intermediate_size": 32}
# Each has its class, the kind of its tokenizer, and its settings.
FAMILIES = {
    "llama": ("Llama", "llama3", {}),
    "mistral": ("Mistral", "llama2", {"head_dim": 32}),
    "ministral": ("Ministral", "tekken", {"head_dim": 16}),
    "mixtral": ("Mixtral", "llama2", _EXPERTS),
    "smollm3": ("SmolLM3", "llama3", {"num_hidden_layers": 5}),
    "qwen2": ("Qwen2", "qwen2", {}),
    "qwen2_moe": ("Qwen2Moe", "qwen2", {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3": ("Qwen3", "qwen2", {"head_dim": 32}),
    "qwen3_moe": ("Qwen3Moe", "qwen2", {**_QWEN_EXPERTS, "norm_topk_prob": True}),
    "gemma2": (
        "Gemma2",
        "gemma",
        {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": ("Gemma3", "gemma", {**_GEMMA, "num_hidden_layers": 7}),
    "phi3": ("Phi3", "llama2", {}),
    "granite": ("Granite", "gpt2", _GRANITE),
    "granitemoe": ("GraniteMoe", "gpt2", _GRANITE | _EXPERTS),
    "granitemoeshared": (
        "GraniteMoeShared",
        "gpt2",
        {**_GRANITE, **_EXPERTS, "shared_intermediate_size": 32},
    ),
    "granite4": (
        "GraniteMoeHybrid",
        "dbrx",
        {
            **_GRANITE_4,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "rope",
        },
    ),
}


def build(family, seed=0, **changes):
    """Its weights are large, so that attention is sharp, and a slip in RoPE shows."""
    name, _, settings = FAMILIES[family]
    model = tiny.build(f"{name}ForCausalLM", seed, **{**SIZES, **settings, **changes})
    return tiny.tuned(model, seed + 1, scale=0.15)


def saved(family, folder, model=None, **changes):
    tiny_tokenizers.save(FAMILIES[family][1], folder)
    (model or build(family, **changes)).save_pretrained(folder)
    return folder


def loaded(folder, **options):
    # Only eager attention caps Gemma 2's scores.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        attn_implementation="eager",
        output_loading_info=True,
        dtype=torch.float32,
        **options,
    )
    assert not any(report.values()), report
    return model


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def error(found, expected):
    """The largest difference, as a share of the logits' spread."""
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / expected.std()


@contextlib.contextmanager
def read_or_named(path):
    """A damaged file may still be readable. If not, the error must name it."""
    try:
        yield
    except ws.InputError as error:
        if path.name not in str(error):
            raise
