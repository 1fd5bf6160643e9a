"""Telling an adapter from a model by its tensors' names, without importing what reads adapters."""

from __future__ import annotations

import re

MLX_WEIGHTS = "adapters.safetensors"
DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"

_FACTOR = re.compile(
    r"(^|\.)lora(_linear_layer)?[._](embedding_)?(A|B|up|down)(\.|$)|_lora\.(up|down)\.weight$"
    r"|\.(lora_[ab]|(hada|lokr)_w[12](_[ab])?)$|^lora_(unet|te\d?|transformer)_"
)


def is_factor(name: str) -> bool:
    # A model may have a hundred thousand names, and the first test is far quicker.
    return ("lo" in name or "hada" in name) and _FACTOR.search(name) is not None
