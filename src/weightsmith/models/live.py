"""The family of a transformers or peft model that the user has loaded."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import transformers

from weightsmith.errors import InputError
from weightsmith.models.family import Head, Inputs
from weightsmith.models.pretrained import Pretrained, fetched
from weightsmith.models.text import text_inputs
from weightsmith.models.vision import ImageInputs


def live_family(module: Any, head: Head | None) -> Pretrained:
    """Its tokenizer or processor is sought where it was loaded from. Without, it is fed tensors."""
    inputs = Inputs()
    if path := getattr(module, "name_or_path", ""):
        with suppress(InputError):
            if module.main_input_name == "pixel_values":
                inputs = ImageInputs(fetched(transformers.AutoImageProcessor, path, "it"))
            else:
                inputs = text_inputs(module, path, None, None)
    if head and head.labels and getattr(module.config, "num_labels", None) == head.size:
        known = [label for _, label in sorted(module.config.id2label.items())]
        labels = tuple(known) if sorted(known) == sorted(head.labels) else head.labels
        module.config.id2label = dict(enumerate(labels))
        module.config.label2id = {label: number for number, label in enumerate(labels)}
        head = Head(head.size, labels)
    return Pretrained(module, inputs, head)
