"""Models in which what a layer computes depends on its number, in a way that no setting undoes."""

from __future__ import annotations

from weightsmith.weights.io.formats.side_files import Json

# transformers has no table of these. They come from its models' code.
_MODEL_TYPES = {
    "diffllama": "each layer's number sets its lambda",
    "beam": "each layer's number scales its residuals",
}
_SETTINGS = (
    "scale_attn_by_inverse_layer_idx",
    "n_layers_per_attn_res_block",
    "n_recurrent_layers",
    "ple_layer_ids",
    "kv_source_layers",
)


def why_places_matter(settings: Json) -> str | None:
    """Why a layer of a model with these settings would compute something else in another place."""
    for key in _SETTINGS:
        if value := settings.get(key):
            return f"{key} is {value}"
    return _MODEL_TYPES.get(str(settings.get("model_type")))
