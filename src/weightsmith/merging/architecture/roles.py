"""The few roles that matter in a merge, told from a tensor's name."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from enum import StrEnum

from weightsmith.weights.naming import core_name


class Role(StrEnum):
    EMBEDDING = "embedding"  # comes before the layers
    FINAL_NORM = "final_norm"  # comes after them, and is part of the backbone
    HEAD = "head"  # comes after them, and belongs to a task


def _any_part(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(words.split())})(?:\.|$)")


_HEAD = _any_part(
    r"lm_head\w* embed_out proj_out output_layer final_logits_bias cls classifier pre_classifier "
    r"\w*classification_head\w* score qa_outputs vocab_transform vocab_projector vocab_layer_norm "
    r"v_head ^heads? ^fc ^output ^decoder\.(?:weight|bias) \w+_predictions"
)
_PATTERNS = {
    Role.FINAL_NORM: _any_part(
        r"pooler ln_f norm_f ln_post ln_final ln_out final_\w*norm\w* post_layernorm fc_norm "
        r"\w+_projection ^(?:\w+\.)?(?:norm|layer_?norm)\.(?:weight|bias) \d+_\w+/\w+"
    ),
    Role.EMBEDDING: _any_part(
        r"\w*embed\w* wte wpe shared cls_token mask_token pre_layrnorm ln_pre conv[12] rotary_emb"
    ),
}
_TOKEN_EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|word_embeddings|wte|embed_in|tok_embeddings|token_embedding|shared"
    r"|backbone\.embeddings?)\.weight$"
)
_TOKEN_HEAD = re.compile(
    r"(?:^|\.)(?:lm_head|lm_head\.decoder|embed_out|proj_out|output_layer|vocab_projector"
    r"|predictions|predictions\.decoder|generator_lm_head|^output|^decoder)\.(?:weight|bias)$"
)
# Models compute these again when they are built, and only some versions store them.
_DERIVED = re.compile(
    r"(?:^|\.)(?:inv_freq|position_ids|token_type_ids|masked_bias|causal_mask"
    r"|(?:attn|attention|crossattention)\.bias|relative_position_index)$"
)
_VISION = {"vision_tower", "vision_model", "visual", "vision_encoder"}
_PROJECTOR = {"multi_modal_projector", "mm_projector", "connector"}
_CATCH_ALL = ("default", "text_decoder", "shared")


def role_of(name: str, given: Mapping[str, str] | None = None) -> Role | None:
    """The role of a tensor outside the layers. `given` maps parts of names to the user's roles."""
    for part, role in (given or {}).items():
        if part in name:
            return Role(role)
    core = core_name(name)
    if match := _HEAD.search(core):
        return None if re.search(r"\.\d+\.", core[: match.start() + 1]) else Role.HEAD
    if _PATTERNS[Role.EMBEDDING].search(core):
        return Role.EMBEDDING
    return Role.FINAL_NORM if _PATTERNS[Role.FINAL_NORM].search(core) else None


def is_token_embedding(name: str) -> bool:
    return _TOKEN_EMBEDDING.search(core_name(name)) is not None


def is_token_head(name: str) -> bool:
    """Whether it is the weight or bias that scores each token of the vocabulary."""
    return _TOKEN_HEAD.search(core_name(name)) is not None and role_of(name) is Role.HEAD


def is_derived(name: str) -> bool:
    return _DERIVED.search(name) is not None


def is_vision(name: str) -> bool:
    return not _VISION.isdisjoint(name.split("."))


def module_of(name: str, modules: Collection[str]) -> str | None:
    """Which of a recipe's modules a tensor belongs to, if any."""
    leading = set(core_name(name).split(".")[:2])
    if is_vision(name):
        leading = _VISION
    elif leading & _PROJECTOR:
        leading = _PROJECTOR
    elif "decoder" in modules and is_token_head(name):
        leading = {"decoder"}
    for module in modules:
        if module in leading:
            return module
    # A tensor that has a module of its own is not swept up by one that stands for the rest.
    taken = {
        "text_decoder": _VISION | _PROJECTOR | {"audio_tower"},
        "shared": {"encoder", "decoder"},
    }
    rest = (m for m in _CATCH_ALL if m in modules and not leading & taken.get(m, set()))
    return next(rest, None)
