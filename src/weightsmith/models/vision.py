"""Families of models that read images."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from weightsmith.config.blocks import Located
from weightsmith.errors import InputError
from weightsmith.models.family import Head, Inputs
from weightsmith.models.pretrained import Pretrained, WeightType, fetched, fetched_classifier


class ImageInputs(Inputs):
    """The model's own processor resizes and normalises, as it will when the model is used."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, value: Any) -> Any:
        from PIL import Image

        if not isinstance(value, torch.Tensor) or value.ndim != 3 or len(value) not in (1, 3):
            found = f"of shape {list(value.shape)}" if hasattr(value, "shape") else f"{value!r:.40}"
            raise InputError(f"The model reads images of 1 or 3 channels, not an input {found}.")
        if value.min() < -1 or value.max() > 2:
            raise InputError(
                "This image has values far outside 0 to 1. The model's processor normalises it, so "
                "remove `normalize` from the transforms."
            )
        pixels = (value.clamp(0, 1) * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0)
        image = Image.fromarray(pixels.contiguous().numpy())
        return {"pixel_values": self._processor(image, return_tensors="pt")["pixel_values"][0]}

    def save(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)


def image_classifier(
    path: Located,
    processor: dict[str, Any] | None = None,
    dtype: WeightType = WeightType.FLOAT32,
    options: dict[str, Any] | None = None,
    head: Head | None = None,
) -> Pretrained:
    """A transformers image model, such as ResNet, ViT or DINOv2, with a head for the task.
    `processor` changes its preprocessing, as in `{size: {shortest_edge: 64}}`."""
    kind = transformers.AutoModelForImageClassification
    model, head = fetched_classifier(kind, path, dtype, options, head)
    own = fetched(transformers.AutoImageProcessor, path, "the image processor", **processor or {})
    return Pretrained(model, ImageInputs(own), head)
