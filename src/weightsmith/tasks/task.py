"""What a task is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np
import torch
from pydantic import Field

from weightsmith.config.components import build_block
from weightsmith.data import DATASETS, TRANSFORMS
from weightsmith.data.collation import IGNORED, batch_size_of, pad
from weightsmith.data.loader import Batches, Loader
from weightsmith.data.settings import LoaderSettings
from weightsmith.data.splits import Phase, Splits, is_stream
from weightsmith.data.transforms import is_image, to_tensor
from weightsmith.errors import InputError
from weightsmith.models.family import Family, Head, Inputs
from weightsmith.tasks.hook import Hook

if TYPE_CHECKING:
    from weightsmith.training.run import Run

Transform = Annotated[Callable[[Any], Any], TRANSFORMS]
Loss: TypeAlias = torch.Tensor | Mapping[str, torch.Tensor]

INPUT_NAMES = ("input", "text", "sentence", "image", "img", "features", "x")


class Task(Hook):
    """Write `forward` and `loss`. A task is also a hook, and is called before the other hooks.

    `transforms` change each training input. `preprocess` follows them, in every phase.
    """

    monitor = "loss"  # the score that says which checkpoint is best
    _score_names: tuple[str, ...] = ()  # where they are known in advance
    run: Run
    data: Splits | None = None
    transforms: Sequence[Callable[[Any], Any]] = ()
    preprocess: Sequence[Callable[[Any], Any]] = ()
    inputs = Inputs()

    def __init__(
        self,
        data: Annotated[Any, DATASETS],
        transforms: Sequence[Transform] = (),
        preprocess: Sequence[Transform] = (),
        valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None,
    ) -> None:
        is_block = isinstance(data, str) or (isinstance(data, dict) and "type" in data)
        self.data = Splits.of(build_block(DATASETS, data) if is_block else data)
        if valid_fraction:
            self.data = self.data.with_holdout(valid_fraction)
        self.transforms = [build_block(TRANSFORMS, each) for each in transforms]
        self.preprocess = [build_block(TRANSFORMS, each) for each in preprocess]

    def forward(self, model: torch.nn.Module, batch: Any) -> Any:
        """By default the model gets a tuple's first item, a dict's items, or else the batch."""
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(batch[0] if isinstance(batch, tuple | list) else batch)

    def loss(self, output: Any, batch: Any) -> Loss:
        """A mean over the batch, a value for each sample or token, or a dict of such parts.

        The parts are added, unless one is named `loss`, which then is the total.
        """
        raise InputError(f"The task {type(self).__name__} must define `loss(self, output, batch)`.")

    def metrics(self, output: Any, batch: Any) -> Mapping[str, Any]:
        """Scores to average over an evaluation, each a mean or a value for each sample."""
        return {}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The scores of an evaluation, from those averages."""
        return means

    def evaluate(self, model: torch.nn.Module, phase: Phase) -> Mapping[str, float] | None:
        """Override it to score the model in another way than by the phase's batches."""
        return None

    def log(self, name: str = "", value: Any = None, /, **values: Any) -> None:
        self.run.log(name, value, **values)

    def stop(self, reason: str = "the task asked to stop") -> None:
        self.run.stop(reason)

    def weight(self, batch: Any) -> float:
        """How many things a mean loss is the mean of: labelled tokens if any, or else samples."""
        if type(batch) is tuple and isinstance(batch[0], torch.Tensor) and batch[0].ndim:
            return int(batch[0].shape[0])
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if isinstance(labels, torch.Tensor) and labels.ndim > 1 and labels.dtype is torch.long:
            return int((labels != IGNORED).sum())
        if (size := batch_size_of(batch)) is None:
            raise InputError(
                f"Cannot tell the size of a batch that is a {type(batch).__name__}. Define "
                f"`weight(self, batch)` in {type(self).__name__}."
            )
        return size

    def tokens(self, batch: Any) -> int:
        """How many tokens the model reads, without padding."""
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        if not isinstance(inputs, dict):
            return 0
        if "attention_mask" in inputs:
            return int(inputs["attention_mask"].sum())
        return inputs["input_ids"].numel() if "input_ids" in inputs else 0

    def prepare(self, sample: Any, phase: Phase) -> Any:
        """Make a sample ready for collation. It may run in a worker."""
        if not self.transforms and not self.preprocess:
            return sample
        if isinstance(sample, tuple):
            parts = self.transformed(sample[0], phase), *sample[1:]
            return getattr(type(sample), "_make", tuple)(parts)
        if isinstance(sample, Mapping):
            key = next((name for name in INPUT_NAMES if name in sample), None) or next(iter(sample))
            return {**sample, key: self.transformed(sample[key], phase)}
        return self.transformed(sample, phase)

    def transformed(self, value: Any, phase: Phase) -> Any:
        if not isinstance(value, torch.Tensor) and is_image(value):
            value = to_tensor(value)
        for transform in self.transforms if phase is Phase.TRAIN else ():
            value = transform(value)
        for transform in self.preprocess:
            value = transform(value)
        return value

    def collate(self, samples: Sequence[Any]) -> Any:
        return pad(samples, {"input_ids": getattr(self.inputs, "pad_id", 0)})

    def length(self, sample: Any) -> int:
        """What `group_by_length` sorts by: characters of text, or an array's first axis."""
        if isinstance(sample, Mapping | tuple):
            return sum(map(self.length, sample.values() if isinstance(sample, Mapping) else sample))
        if isinstance(sample, list) and sample and isinstance(sample[0], Mapping):
            return sum(map(self.length, sample))
        return len(sample) if isinstance(sample, str | list) or np.ndim(sample) else 0

    def _head(self, is_needed: bool) -> Head | None:
        """What the model's last layer must give. Unless it `is_needed`, only if that is known."""
        return None

    def _attach(self, family: Family, device: torch.device) -> None:
        """Called once the model is built."""
        self.inputs = family.inputs

    def _has(self, phase: Phase) -> bool:
        if self.data is None:
            raise InputError(f"{type(self).__name__} has no data. Call `super().__init__(data)`.")
        return getattr(self.data, phase) is not None

    def _loader(
        self, phase: Phase, settings: LoaderSettings, seed: int, device: torch.device
    ) -> Batches:
        dataset = getattr(self.data, phase)
        return Loader(
            dataset,
            settings,
            phase,
            seed=seed,
            device=device,
            prepare=functools.partial(self.prepare, phase=phase) if self._prepares() else None,
            collate=self.collate,
            length_of=self.length,
            augments=bool(self.transforms),
            owner=self._own_attributes(),
        )

    def _description(self) -> list[str]:
        """How the data was understood, since much of that is inferred."""
        splits = ((phase, getattr(self.data, phase, None)) for phase in Phase)
        sizes = [
            f"{'a stream' if is_stream(x) else f'{len(x):,}'} to {p}"
            for p, x in splits
            if x is not None
        ]
        return [f"Samples: {', '.join(sizes).replace('to valid', 'to validate')}."] if sizes else []

    def _prepares(self) -> bool:
        """Whether `prepare` would change a sample."""
        return bool(self.transforms or self.preprocess) or type(self).prepare is not Task.prepare

    def _own_attributes(self) -> list[Any]:
        return [
            value for name, value in vars(self).items() if name not in ("data", "run", "inputs")
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker needs the task, but not the run and its model."""
        return {name: value for name, value in vars(self).items() if name != "run"}
