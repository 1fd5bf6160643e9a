"""Models in which what a layer computes depends on its number, in a way that no setting undoes."""

from __future__ import annotations

from weightsmith.weights.io.formats.side_files import Json

# transformers has no table of these. They come from its models' code.
_MODEL_TYPES = {
    "diffllama": "each layer's number sets its lambda",
    "beam": "each layer's number scales its residuals",
}


def why_places_matter(settings: Json) -> str | None:
    """Why a layer of a model with these settings would compute something else in another place."""
    if settings.get("scale_attn_by_inverse_layer_idx"):
        return "each layer's number scales its attention (scale_attn_by_inverse_layer_idx)"
    return _MODEL_TYPES.get(str(settings.get("model_type")))
