"""The part of a model that belongs to one task, and its file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import auto
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from weightsmith.config.choices import Choice
from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.runtime.fs.files import File
from weightsmith.weights.io.locations import Location, on_hub, open_hub_folder
from weightsmith.weights.io.output.layout import HEAD_FILE
from weightsmith.weights.tensor.files import Folder, LocalFolder

HEAD_FORMAT = 1


class HeadMode(Choice):
    TRAINED = auto()
    ZERO_SHOT = auto()
    FROZEN_PROBE = auto()


@dataclass(frozen=True)
class Head:
    """What a task asks of a model's last layer."""

    size: int
    labels: tuple[str, ...] | None = None  # None for regression
    prompts: tuple[tuple[str, ...], ...] = ()  # for each class, the texts that describe it
    is_dense: bool = False  # an output for each pixel
    is_sorted: bool = False  # the labels are in the alphabet's order, as nothing gave another


class Headed(nn.Module):
    """A backbone that tasks share, and one task's head on its features."""

    def __init__(self, backbone: nn.Module, head: nn.Module, **settings: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.labels: tuple[str, ...] | None = None  # of the head's outputs
        self.settings = settings  # a head fits only the features that these gave it

    def features(self, *inputs: Any, **named: Any) -> torch.Tensor:
        return self.backbone(*inputs, **named)

    def forward(self, *inputs: Any, **named: Any) -> torch.Tensor:
        return self.head(self.features(*inputs, **named).float())


def backbone_of(model: Any) -> Any:
    """A model without a head apart is all backbone."""
    if isinstance(model, Headed):
        return model.backbone
    return model


def refuse_dense(head: Head | None) -> None:
    if head and head.is_dense:
        raise InputError("This task needs an output for each pixel. Use the model type dense.")


def linear_head(features: int, head: Head | None) -> nn.Module:
    refuse_dense(head)
    if head is None:
        return nn.Identity()
    return nn.Linear(features, head.size)


@dataclass(frozen=True, eq=False)
class FittedHead:
    """A head's weights, apart from any model."""

    size: int
    labels: tuple[str, ...] | None
    tensors: Mapping[str, torch.Tensor]
    settings: Mapping[str, Any] = field(default_factory=dict)
    origin: str = "the head"

    @property
    def shape(self) -> Head:
        """What to build a model for, so that this head fits it."""
        is_dense = any(x.ndim == 4 for x in self.tensors.values())
        return Head(self.size, self.labels, is_dense=is_dense)

    def to_bytes(self) -> bytes:
        notes = {"format": HEAD_FORMAT, "size": self.size, "labels": self.labels, **self.settings}
        # One key, since safetensors writes several in no fixed order.
        return bytes(save(dict(self.tensors), {"weightsmith": json.dumps(notes)}))

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> FittedHead:
        try:
            tensors = load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            notes = json.loads(header["__metadata__"]["weightsmith"])
            if (version := notes.pop("format")) <= HEAD_FORMAT:
                size, labels = int(notes.pop("size")), notes.pop("labels")
                return cls(size, labels and tuple(map(str, labels)), tensors, notes, origin)
        except (SafetensorError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{origin} is damaged ({error}). Remove it, or write it again."
            ) from error
        raise InputError(f"{origin} is in format {version}. Upgrade weightsmith for it.")

    def has_classes_of(self, wanted: Head) -> bool:
        ours, theirs = self.labels or (), wanted.labels or ()
        is_unnamed = bool(ours and theirs) and _are_numbers(ours) and _are_numbers(theirs)
        return self.size == wanted.size and (is_unnamed or sorted(ours) == sorted(theirs))

    def named_for(self, wanted: Head) -> FittedHead:
        """The same weights, with each output under the name that the task has for it."""
        ours, theirs = self.labels or (), wanted.labels or ()
        spellings = {label.casefold(): label for label in theirs}
        if set(theirs) <= set(ours) and (theirs or self.size == wanted.size):
            return self
        if len(spellings) == len(theirs) > 0 and spellings.keys() <= {x.casefold() for x in ours}:
            return replace(self, labels=tuple(spellings.get(x.casefold(), x) for x in ours))
        if self.size == wanted.size and _are_numbers(theirs):
            if not _are_numbers(ours):
                meanings = listing((f"{n} for {label}" for n, label in enumerate(ours)), 8)
                warn(f"{self.origin} takes the task's labels so: {meanings}.", WeightsmithNote)
            return replace(self, labels=theirs)
        if self.size == wanted.size and _are_numbers(ours):
            if wanted.is_sorted:
                raise InputError(
                    f"{self.origin} does not name its classes, and the task has "
                    f"{listing(theirs, 12)}. List them as the task's `labels`, in the order of the "
                    "model's outputs."
                )
            return replace(self, labels=theirs)
        raise InputError(
            f"{self.origin} has {_outputs(self)}, but the task has {_outputs(wanted)}. Name the "
            "task's own expert, or spell the labels alike."
        )


def saved_head(path: str, revision: str | None = None) -> FittedHead | None:
    file = saved_file(HEAD_FILE, path, revision)
    if file is None:
        return None
    return FittedHead.from_bytes(file.read(), file.label)


def saved_file(name: str, path: str, revision: str | None = None) -> File | None:
    """A file in a model's folder, or in a Hub repository."""
    if not revision and os.path.isdir(path):
        folder: Folder = LocalFolder(Path(path))
    else:
        location = Location(path, revision, literal=bool(revision)).parsed()
        if not revision and (os.path.exists(path) or not on_hub(location.name)):
            return None
        folder = open_hub_folder(location)
    if name not in folder.names:
        return None
    return folder.file(name)


def _are_numbers(labels: tuple[str, ...]) -> bool:
    return all(re.fullmatch(f"(LABEL_)?{n}", label) for n, label in enumerate(labels))


def _outputs(head: Head | FittedHead) -> str:
    if head.labels:
        return f"the classes {listing(head.labels, 8)}"
    return f"{head.size} outputs"
