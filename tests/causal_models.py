"""Every causal language model class of transformers, at tiny size."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CLASSES = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
NOT_BUILT = {
    "Gemma3nForConditionalGeneration": "Its vision tower is a full-size model from timm.",
    "Gemma4AssistantForCausalLM": "It gives logits only from another model's hidden states.",
    "Gemma4UnifiedAssistantForCausalLM": "It gives logits only from another model's hidden states.",
}
DEPTH = 4
VOCABULARY = 64
MOST_PARAMETERS = 3_000_000
IDS = torch.tensor([[5, 17, 9, 33, 21, 8, 40, 12, 27, 6, 19, 30]])

# The value of each whole-number setting, by the first pattern that matches its name.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?|\w+_vocab_size": VOCABULARY,
    r"(num|n)_(hidden_|decoder_)?layers?|decoder_layers|num_blocks": DEPTH,
    r"encoder_layers|num_encoder_layers|depth": 2,
    r"hidden_size|d_model|n_embd|emb_dim|(\w+_)?embedding_size|\w+_embed_dim|out_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|dim_ff|dff|d_inner|feed_forward_size": 24,
    r"mamba_(n|num)_heads": 8,
    r"indexer_kv_heads|index_num_heads": 1,
    r"hidden_size_global|backbone_hidden_size|adapter_\w+_(dim|size)|\w+_out_channel": 32,
    r"\w*heads?(_kv)?": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim|mamba_(head_dim|d_head)": 8,
    r"\w*head_(dim|size)|dim_head|d_head|kv_channels": 16,
    r"\w*_rank|\w*lowrank|\w*state_size|mamba_d_state|hidden_size_per_layer_input": 8,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_groups?|mamba_n_groups|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|(attention_)?window_size|\w*chunk_size|\w*chunk_length": 4,
    r"\w*max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 64,
    r"pad_token_id|pad_index": 0,
    r"(bos|eos|decoder_start)_token_id": 1,
    r"image_size": 8,
    r"patch_size": 4,
    r"is_decoder": True,
    r"num_kv_shared_layers": 0,
}
# What the patterns cannot guess, by the name of the config's class.
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_ZAMBA = {"layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"]}
_OWN = {
    "BltConfig": {"encoder_hash_byte_group_vocab": 64},
    "CohereCompassTextConfig": {
        "rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [4, 2, 2]}}
    },
    "DoryConfig": {"n_input_layers": 1, "n_output_layers": 1},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekV2Config": {"num_experts_per_tok": 2},
    "Dots1Config": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "Dots3NoteTextConfig": {"per_layer_config": {}, "sliding_window": 4},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 2]]},
    "HunYuanDenseV1Config": {"head_dim": 16},
    "HunYuanMoEV1Config": {"head_dim": 16},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "LongcatFlashConfig": {"head_dim": 8},
    "Mamba2Config": {"num_heads": 4},
    "MiMoV2FlashConfig": {"num_attention_heads": 4},
    "MinistralConfig": {"head_dim": 16},
    "MllamaTextConfig": {"cross_attention_layers": [3]},
    "MusicgenDecoderConfig": {"num_codebooks": 1},
    "MusicgenMelodyDecoderConfig": {"num_codebooks": 1},
    "Phi4MultimodalAudioConfig": {"nemo_conv_channels": 32},
    "Qwen4ExpTextConfig": _QWEN4,
    "Qwen4MoeTextConfig": _QWEN4,
    "ReformerConfig": {
        "attn_layers": ["local"] * DEPTH,
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 8],
    },
    "XmodConfig": {"default_language": "en_XX"},
    "YoutuConfig": {"pad_token_id": None},
    "Zamba2Config": _ZAMBA,
    "ZambaConfig": _ZAMBA,
    "ZayaConfig": {"num_experts_per_tok": 1},
}


def settings(config_class):
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    values = {}
    for name, field in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        is_whole = type(field.default) is type(size)
        is_required = field.default is None and name in ("num_key_value_heads", "pad_token_id")
        if size is not None and (is_whole or is_required):
            values[name] = size
    for name, nested in config_class.sub_configs.items():
        if name in _OWN.get(config_class.__name__, {}):
            continue
        if nested is transformers.AutoConfig:
            nested = type(getattr(config_class(), name))
        if nested is not type(None):
            values[name] = settings(nested)
            if nested.model_type:
                values[name]["model_type"] = nested.model_type
    return values | copy.deepcopy(_OWN.get(config_class.__name__, {}))


def build(class_name):
    kind = getattr(transformers, class_name)
    config = kind.config_class(**settings(kind.config_class))
    with torch.device("meta"):
        sizes = {name: x.numel() for name, x in kind(copy.deepcopy(config)).named_parameters()}
    assert sum(sizes.values()) < MOST_PARAMETERS, f"{max(sizes, key=sizes.get)} is too large"
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):  # Gemma 4's are infinite until they are trained
            buffer.clamp_(-100, 100)
    return model


def logits(model):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits
