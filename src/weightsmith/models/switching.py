"""Putting one checkpoint after another into a model, and rewriting as few weights as can be."""

from __future__ import annotations

import copy
from contextlib import ExitStack

import torch

from weightsmith.models.family import Family
from weightsmith.models.low_rank import add_low_rank, low_rank_changes, with_low_rank
from weightsmith.models.narrow import store_as
from weightsmith.weights.checkpoint import Checkpoint


class Switcher:
    """A plain LoRA adapter is never rounded to 16 bits. It runs beside weights of that type, and
    is added to those that are used in float32, which saves a tenth of each pass."""

    def __init__(
        self, family: Family, base: Checkpoint, bakes_adapters: bool = False, rounds: bool = False
    ) -> None:
        """The family has been built with the base's weights. It `rounds` them under autocast."""
        self._family, self._base, self._rounds = family, base, rounds
        self._bakes_adapters, self._adapter = bakes_adapters, ExitStack()
        self._held: Checkpoint | None = base
        self._versions = self._current_versions()

    def use(self, checkpoint: Checkpoint) -> Family:
        """The family that computes it. Its parameters may be those of the adapter's base."""
        family = self._shaped_for(checkpoint)
        changes = None
        if not self._bakes_adapters:
            changes = low_rank_changes(family, checkpoint)
        if changes is None:
            self._hold(family, checkpoint)
        elif not self._holds(family, checkpoint):
            assert checkpoint.under is not None
            self._hold(family, checkpoint.under)  # first, as that may change the weights' type
            if self._rounds or any(layer.weight.dtype is not torch.float32 for layer in changes):
                self._adapter.enter_context(with_low_rank(changes))
            else:
                self._held = None  # in case it fails halfway
                add_low_rank(changes)
                if family.module is self._family.module:
                    self._held, self._versions = checkpoint, self._current_versions()
        family.take_settings(checkpoint)
        return family

    def bake(self, checkpoint: Checkpoint, is_wide: bool) -> Family:
        """The family whose parameters are the checkpoint's weights, for the caller to change."""
        family = self._shaped_for(checkpoint)
        self._held = None
        if is_wide and family.holding:
            family = copy.copy(family)
            family.holding = None
            store_as(family.module, torch.float32)
        family.fill(checkpoint)
        return family

    def _shaped_for(self, checkpoint: Checkpoint) -> Family:
        self._adapter.close()
        return self._family.shaped_for(checkpoint)

    def _hold(self, family: Family, checkpoint: Checkpoint) -> None:
        if family.module is not self._family.module:  # it has been built for this one alone
            family.fill(checkpoint)
            return
        # Each adapter has opened its base by itself.
        if checkpoint.locations and checkpoint.locations == self._base.locations:
            checkpoint = self._base
        if not self._holds(family, checkpoint):
            self._held = None  # in case it fails halfway
            family.fill(checkpoint)
            self._held, self._versions = checkpoint, self._current_versions()

    def _holds(self, family: Family, checkpoint: Checkpoint) -> bool:
        # Weights with no location are live, and change.
        if family.module is not self._family.module or not checkpoint.locations:
            return False
        return checkpoint is self._held and self._versions == self._current_versions()

    def _current_versions(self) -> list[object]:
        """torch counts changes in place, such as a task's own `evaluate` may make.

        BatchNorm's statistics escape that count, but its number of batches does not.
        """
        head = set(self._family.head_tensors().values())
        tensors = *self._family.module.parameters(), *self._family.module.buffers()
        try:
            return [(id(x), x._version) for x in tensors if x not in head]
        except RuntimeError:  # in inference mode nothing is counted, so nothing is known
            return [object()]
