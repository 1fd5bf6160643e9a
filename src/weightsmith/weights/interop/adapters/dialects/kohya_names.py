"""kohya's names have underscores for dots. In common models, the words tell where the dots were."""

from __future__ import annotations

import re

# A name must consist of one family's words, since `conv_out.proj` in one is `conv.out_proj` in
# another.
_FAMILIES = {
    "diffusers' UNet": """
        down_blocks mid_block up_blocks attentions resnets downsamplers upsamplers conv conv1 conv2
        transformer_blocks attn1 attn2 to_q to_k to_v to_out ff net proj proj_in proj_out conv_in
        conv_out conv_shortcut conv_norm_out time_emb_proj time_embedding add_embedding linear_1
        linear_2 norm norm1 norm2 norm3""",
    "the original UNet": """
        input_blocks middle_block output_blocks in_layers emb_layers out_layers skip_connection op
        conv time_embed label_emb out transformer_blocks attn1 attn2 to_q to_k to_v to_out ff net
        proj proj_in proj_out norm norm1 norm2 norm3""",
    "diffusers' Flux, SD3 and Qwen-Image": """
        transformer_blocks single_transformer_blocks attn attn2 to_q to_k to_v to_out add_q_proj
        add_k_proj add_v_proj to_add_out ff ff_context net proj norm norm1 norm1_context linear
        proj_mlp proj_out norm_out x_embedder context_embedder time_text_embed timestep_embedder
        text_embedder guidance_embedder linear_1 linear_2 img_mlp txt_mlp img_mod txt_mod""",
    "the original Flux": """
        double_blocks single_blocks img_attn txt_attn img_mlp txt_mlp img_mod txt_mod qkv proj lin
        linear linear1 linear2 modulation img_in txt_in time_in vector_in guidance_in in_layer
        out_layer final_layer adaLN_modulation""",
    "CLIP": """
        text_model encoder layers self_attn q_proj k_proj v_proj out_proj mlp fc1 fc2 layer_norm1
        layer_norm2 final_layer_norm text_projection""",
    "T5": "encoder block layer SelfAttention DenseReluDense q k v o wi_0 wi_1 wo",
    "Llama and its kin": """
        model language_model layers self_attn q_proj k_proj v_proj o_proj qkv_proj mlp gate_proj
        up_proj down_proj gate_up_proj embed_tokens lm_head experts shared_expert shared_experts
        shared_expert_gate block_sparse_moe gate w1 w2 w3""",
}


def _word_pattern(words: str) -> re.Pattern[str]:
    longest_first = sorted(words.split(), key=len, reverse=True)
    return re.compile(rf"({'|'.join(longest_first)}|[0-9]+)(?:_(?=.)|\Z)", re.DOTALL)


_WORDS = [_word_pattern(words) for words in _FAMILIES.values()]


def with_dots(name: str) -> str | None:
    """The module's own name, or None if it is of no family that is known."""
    for pattern in _WORDS:
        words, position = [], 0
        while match := pattern.match(name, position):
            words.append(match[1])
            position = match.end()
        if position == len(name):
            return ".".join(words)
    return None
