"""kohya's names have underscores for dots. In the common models, the words tell where dots were."""

from __future__ import annotations

import re

_WORDS = """
    down_blocks mid_block up_blocks attentions resnets downsamplers upsamplers transformer_blocks
    attn attn1 attn2 to_q to_k to_v to_out ff net proj proj_in proj_out conv conv1 conv2 conv_in
    conv_out conv_shortcut conv_norm_out time_emb_proj time_embedding add_embedding linear linear_1
    linear_2 norm norm1 norm2 norm3

    input_blocks middle_block output_blocks in_layers emb_layers out_layers skip_connection op
    time_embed label_emb out

    double_blocks single_blocks img_attn txt_attn img_mlp txt_mlp img_mod txt_mod qkv lin linear1
    linear2 modulation img_in txt_in time_in vector_in guidance_in in_layer out_layer final_layer
    adaLN_modulation

    single_transformer_blocks add_q_proj add_k_proj add_v_proj to_add_out ff_context norm1_context
    proj_mlp norm_out x_embedder context_embedder time_text_embed timestep_embedder text_embedder
    guidance_embedder

    text_model encoder layers self_attn q_proj k_proj v_proj out_proj mlp fc1 fc2 layer_norm1
    layer_norm2 final_layer_norm text_projection block layer SelfAttention DenseReluDense q k v o
    wi_0 wi_1 wo

    model language_model o_proj qkv_proj gate_proj up_proj down_proj gate_up_proj embed_tokens
    lm_head experts shared_expert shared_experts block_sparse_moe gate w1 w2 w3
"""
_LONGEST_FIRST = sorted(_WORDS.split(), key=len, reverse=True)
_WORD = re.compile(rf"({'|'.join(_LONGEST_FIRST)}|[0-9]+)(?:_(?=.)|\Z)", re.DOTALL)


def with_dots(name: str) -> str | None:
    """The module's own name, or None if it has a word that is not known."""
    words, position = [], 0
    while position < len(name):
        if not (match := _WORD.match(name, position)):
            return None
        words.append(match[1])
        position = match.end()
    return ".".join(words)
