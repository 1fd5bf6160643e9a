"""Loading and saving the models of transformers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import auto
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from weightsmith.config.choices import Choice
from weightsmith.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.models.family import Family, Head, Inputs
from weightsmith.weights.locations import is_hub_id, not_found


class WeightType(Choice):
    FLOAT32 = auto()
    BFLOAT16 = auto()


class Pretrained(Family):
    """A transformers model. It is saved in the Hugging Face layout."""

    def __init__(self, module: nn.Module, inputs: Inputs, head: Head | None = None) -> None:
        super().__init__(module, head)
        self.inputs = inputs

    def head_parameters(self) -> list[nn.Parameter]:
        body = set(self.module.base_model.parameters())
        return [x for x in self.module.parameters() if x not in body] if self.head else []

    def checkpoint_activations(self) -> None:
        if self.backbone.supports_gradient_checkpointing:
            self.backbone.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            super().checkpoint_activations()

    def save(self, folder: Path) -> None:
        with _quietly():
            if self.saves_adapter:
                self.adapter.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # a form with nothing filled in
            else:
                super().save(folder)
            self.inputs.save(folder)

    def _save_whole(self, folder: Path) -> None:
        self.backbone.save_pretrained(folder)


def fetched(kind: Any, path: str, what: str, **options: Any) -> Any:
    """`from_pretrained` on a folder, or on a Hub id with an optional `@revision`."""
    if os.path.isdir(path):
        name, revision = os.path.abspath(path), ""  # an adapter names its base by this
    else:
        name, _, revision = path.partition("@")
        if not is_hub_id(name):
            raise not_found(name)
    try:
        with _quietly():
            options = {"trust_remote_code": False, **options}
            return kind.from_pretrained(name, revision=revision or None, **options)
    except (OSError, ValueError, RuntimeError, ImportError, TypeError, KeyError) as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load {what} from {path}: {cause}") from error


def fetched_model(kind: Any, path: str, dtype: WeightType, options: dict[str, Any] | None) -> Any:
    """Weights of the backbone that the checkpoint does not give are never left random silently."""
    if Path(path, "adapter_config.json").exists() and not Path(path, "config.json").exists():
        raise InputError(f"{path} is an adapter. Give its base as `path`, and it as `start_from`.")
    model, report = fetched(
        kind,
        path,
        "the model",
        dtype=getattr(torch, dtype),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options or {},
    )
    # For an adapter, which must name the very base that it was trained on.
    model.hub_revision = None if os.path.isdir(path) else path.partition("@")[2] or None
    resized = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    fresh = sorted({*report["missing_keys"], *resized})
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if lost := [name for name in fresh if name.startswith(prefix) and "pooler." not in name]:
        raise InputError(
            f"{path} has no weights that fit {listing(lost)} of {type(model).__name__}, so they "
            "would be random. Check the model's `type` and `options`."
        )
    if fresh:
        warn(f"These start from random values: {listing(fresh)}.", WeightsmithNote)
    return model


def fetched_classifier(
    kind: Any, path: str, dtype: WeightType, options: dict[str, Any] | None, head: Head | None
) -> tuple[Any, Head | None]:
    """A model with a head for the task. One that knows the task's labels keeps their order."""
    if head is None:
        return fetched_model(kind, path, dtype, options), None
    trust = {k: v for k, v in (options or {}).items() if k == "trust_remote_code"}
    known = fetched(transformers.AutoConfig, path, "the config", **trust).id2label or {}
    if head.labels and sorted(known.values()) == sorted(head.labels):
        head = Head(head.size, tuple(known[number] for number in sorted(known)))
    elif len(known) == head.size and not str(known.get(0)).startswith("LABEL_"):
        warn(
            f"The head of {path} was made for {listing(known.values())}, and is trained anew from "
            "there.",
            WeightsmithNote,
        )
    labels = head.labels or [f"LABEL_{number}" for number in range(head.size)]
    described = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": "single_label_classification" if head.labels else "regression",
    }
    return fetched_model(kind, path, dtype, described | (options or {})), head


@contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' bars and its report on loading, which `fetched_model` gives itself."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
