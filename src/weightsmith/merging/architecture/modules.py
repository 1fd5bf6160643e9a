"""The modules of a recipe: the parts of a multimodal model or of an encoder-decoder."""

from collections.abc import Collection

from weightsmith.merging.architecture.model import Model
from weightsmith.weights.diffusion import may_lack
from weightsmith.weights.naming import core_name
from weightsmith.weights.roles import VISION_TOWERS, is_token_head, is_vision

_PROJECTOR = {"multi_modal_projector", "mm_projector", "connector"}
_CATCH_ALL = ("text_decoder", "shared", "default")


def module_of(name: str, modules: Collection[str]) -> str | None:
    """Which of a recipe's modules a tensor belongs to, if any."""
    leading = set(core_name(name).split(".")[:2])
    if is_vision(name):
        leading = VISION_TOWERS
    elif leading & _PROJECTOR:
        leading = _PROJECTOR
    elif "decoder" in modules and is_token_head(name):
        leading = {"decoder"}
    for module in modules:
        if module in leading:
            return module
    # A tensor that has a module of its own is not swept up by one that stands for the rest.
    taken = {
        "text_decoder": VISION_TOWERS | _PROJECTOR | {"audio_tower"},
        "shared": {"encoder", "decoder"},
    }
    rest = (m for m in _CATCH_ALL if m in modules and not leading & taken.get(m, set()))
    return next(rest, None)


def must_have_tower(model: Model, name: str) -> bool:
    """Whether its config describes the tower of a tensor that it lacks, or it has none to tell."""
    if not model.config:
        return not may_lack(model.checkpoint, name)
    leading = set(core_name(name).split(".")[:2])
    if is_vision(name) or leading & _PROJECTOR:
        return "vision_config" in model.config
    if leading & {"audio_tower", "audio_model"}:
        return "audio_config" in model.config
    if leading & {"text_model", "language_model"}:
        return "text_config" in model.config
    return False
