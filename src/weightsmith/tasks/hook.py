"""The points at which a run calls out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightsmith.training.run import Run


class Hook:
    """Override any of these. A method that is not overridden costs nothing."""

    def on_train_start(self, run: Run) -> None:
        """At every start, a resumed one too. The model and the position are restored by now."""

    def after_load(self, run: Run) -> None:
        """After `on_train_start` and `load_state_dict`, in a resumed run."""

    def on_epoch_start(self, run: Run) -> None:
        """Once for each epoch, however often the run is resumed within it."""

    def on_step_start(self, run: Run) -> None:
        """The step's data is loaded. `run.step` counts the steps before it."""

    def before_forward(self, run: Run) -> None:
        """For each micro-batch, in every phase. `run.batch` may be replaced."""

    def after_forward(self, run: Run) -> None:
        """`run.output` may be replaced."""

    def after_loss(self, run: Run) -> None:
        """`run.loss`, the micro-batch's mean, may be replaced."""

    def after_backward(self, run: Run) -> None:
        """Once a step, with its whole gradient, unscaled and not yet clipped."""

    def on_step_end(self, run: Run) -> None:
        """The weights are updated, and `run.step` counts this step."""

    def on_epoch_end(self, run: Run) -> None:
        """After the `on_step_end` of its last step. `run.epoch` counts it."""

    def on_evaluation_start(self, run: Run) -> None:
        """`run.phase` is valid or test."""

    def on_evaluation_end(self, run: Run) -> None:
        """The scores are in `run.metrics`. An evaluation that a signal cuts short has no end."""

    def after_save(self, run: Run) -> None:
        """`run.checkpoint` is the new checkpoint's folder."""

    def on_train_end(self, run: Run) -> None:
        """A limit was reached or a stop asked for. The model is not yet written."""

    def on_failure(self, run: Run) -> None:
        """`run.error` is about to be raised."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold: tensors, arrays and plain values, in any containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


EVENTS = tuple(name for name in vars(Hook) if name.startswith(("on_", "before_", "after_")))
