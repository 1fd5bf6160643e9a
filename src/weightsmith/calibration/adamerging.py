"""AdaMerging: the weights of task arithmetic, learnt from the entropy of the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from weightsmith.calibration.lab import Feed, Lab, gradients, parameters_among
from weightsmith.calibration.outputs import Outputs
from weightsmith.calibration.piles import Pile, shuffled
from weightsmith.merging.methods.with_data import AdaMerging, Granularity
from weightsmith.weights.checkpoint import Checkpoint

_ROOM = 2_000_000_000  # for the deltas; more go to a temporary file


def learn_weights(
    lab: Lab,
    feeds: Sequence[Feed],
    method: AdaMerging,
    start: Checkpoint,
    deltas: Sequence[Checkpoint],
) -> dict[str, list[float]]:
    """By tensor, a weight for each delta. `start` is the merge with the initial weights."""
    names = parameters_among(lab.weights(start))
    pile, learnt = Pile(lab.device, _ROOM), []
    for parameter, (name, *_) in names.items():
        if name not in deltas[0]:  # a rule or a head's setting says where it comes from
            continue
        stacked = torch.stack([delta[name].torch().float().flatten() for delta in deltas])
        if stacked.any():
            pile.append((parameter.detach().float().clone(), stacked))
            learnt.append(parameter)
    rows = len(learnt) if method.by is Granularity.LAYER else 1
    weights = torch.full((rows, len(deltas)), method.initial, device=lab.device)
    optimizer = torch.optim.Adam([unclamped := weights.clone()], method.lr)
    streams = [shuffled(len(feed.batches), lab.seed) for feed in feeds]
    for _ in range(method.steps if learnt else 0):
        total = _gradients(lab, {x: next(n) for x, n in zip(feeds, streams, strict=True)}, learnt)
        slopes = torch.stack([x[1] @ own.flatten() for x, own in zip(pile, total, strict=True)])
        slopes = slopes if rows == len(learnt) else slopes.sum(0, keepdim=True)
        unclamped.grad = slopes * (weights == unclamped)
        optimizer.step()
        weights = unclamped.clamp(0, 1)
        moves = (weights - method.initial).expand(len(learnt), -1)
        for parameter, (first, stacked), move in zip(learnt, pile, moves, strict=True):
            parameter.data.copy_(first + (move @ stacked).view_as(first))
    found = dict(zip(learnt, weights.expand(len(learnt), -1).tolist(), strict=True))
    rest = weights[0].tolist() if rows == 1 else [method.initial] * len(deltas)
    return {name: found.get(x, rest) for x, own in names.items() for name in own}


def _gradients(
    lab: Lab, batches: Mapping[Feed, int], parameters: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    totals = [torch.zeros_like(x, dtype=torch.float32) for x in parameters]
    for feed, number in batches.items():
        with lab.running(feed) as run:
            found = gradients(partial(_entropy, run, feed.batches[number]), parameters)
        for total, gradient in zip(totals, found, strict=True):
            if gradient is not None:
                total += gradient
    return totals


def _entropy(run: Callable[[Any], Outputs], batch: Any) -> torch.Tensor:
    logs = run(batch).rows.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1).mean()
