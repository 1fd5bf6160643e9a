"""Optimizers around other optimizers."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field, PositiveInt


def parameters_of(optimizer: Any) -> list[Any]:
    """In the order by which its state numbers them."""
    return [x for group in optimizer.param_groups for x in group["params"]]


class Wrapper:
    optimizer: Any

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()


class Lookahead(Wrapper):
    """Every `every_steps`, move slow weights by the `share` towards the fast ones, and go on from
    there (Zhang et al., 2019)."""

    def __init__(
        self,
        optimizer: Any,
        every_steps: PositiveInt = 5,
        share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    ) -> None:
        self.optimizer = optimizer
        self._every_steps = every_steps
        self._share = share
        self._steps = 0
        self._fast = parameters_of(optimizer)
        self._slow = [x.detach().clone() for x in self._fast]

    def step(self, *closure: Any) -> None:
        self.optimizer.step(*closure)
        self._steps += 1
        if self._steps % self._every_steps == 0:
            for slow, fast in zip(self._slow, self._fast, strict=True):
                fast.detach().copy_(slow.lerp_(fast.detach(), self._share))

    def state_dict(self) -> dict[str, Any]:
        slow = {number: {"slow": x} for number, x in enumerate(self._slow)}
        return {"inner": self.optimizer.state_dict(), "steps": self._steps, "state": slow}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["inner"])
        self._steps = state["steps"]
        for number, entry in state["state"].items():
            self._slow[number].copy_(entry["slow"])
