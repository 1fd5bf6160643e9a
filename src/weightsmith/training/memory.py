"""Running a step again in smaller micro-batches, when it runs out of memory."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from weightsmith.data.loader import Batches
from weightsmith.data.splits import Phase
from weightsmith.errors import WeightsmithError, counted, warn
from weightsmith.training.run import Run

Value = TypeVar("Value")

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


@dataclass
class Halving:
    run: Run
    loaders: Mapping[Phase, Batches]
    _replaced: tuple[object, Sequence[Any]] = (None, ())  # L-BFGS asks for a step's batches again

    def attempt(
        self, work: Callable[[Any], Value], batches: Sequence[Any], undo: Callable[[], None]
    ) -> Value:
        """The whole step starts again, as a backward pass that fails leaves part of a gradient."""
        run, logged = self.run, len(self.run._means.pending)
        given = batches
        if self._replaced[0] is given:
            batches = self._replaced[1]
        while True:
            try:
                return work(batches)
            except (RuntimeError, MemoryError) as error:
                if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                    raise
            # Only here is the traceback gone, and with it the activations.
            run.batch = run.output = run.loss = None
            del run._means.pending[logged:]
            undo()
            gc.collect()
            batches = self._halved()
            self._replaced = given, batches

    def _halved(self) -> Sequence[Any]:
        run = self.run
        failure, key = f"Step {run.step + 1:,} ran out of memory", f"loaders.{run.phase}"
        if run.phase is not Phase.TRAIN:
            failure = f"Scoring the {run.phase} data ran out of memory"
        elif run._mode.splits_model:
            raise WeightsmithError(
                f"{failure}, and one rank cannot repeat it alone. Lower `{key}.micro_batch_size`."
            )
        if run.device.type == "cuda":
            torch.cuda.empty_cache()
        if (smaller := self.loaders[run.phase].halved()) is None:
            raise WeightsmithError(
                f"{failure} on one sample. Try `activation_checkpointing`, `precision: bf16`, "
                "shorter inputs or `parallel: fsdp`."
            )
        size, batches = smaller
        warn(
            f"{failure}, so it goes on with {counted(size, 'sample')} at a time. To start so, set "
            f"`{key}.micro_batch_size`."
        )
        return batches
