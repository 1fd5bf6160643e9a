"""What a merge entry will take, roughly, for a dry run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from weightsmith.fusion.method import FitCost
from weightsmith.merging.estimates import estimate
from weightsmith.runtime.machine import resident_bytes

if TYPE_CHECKING:
    from weightsmith.fusion.context import FitContext
    from weightsmith.merging.planning.plan import Plan

BACKWARD, WRITING, _BATCHNORM = 3.5, 2, 4  # in forward passes over the same samples
_SECONDS_A_WEIGHT = 3e-9  # to go through a model's worth of gradients, or of Adam's state


class MergeNeeds(NamedTuple):
    seconds: float
    memory: int  # of the whole process
    is_limit: bool = False  # the time is a budget


class MergeCosts(NamedTuple):
    """Of making one merge. The times differ in how often a search pays them."""

    once: float
    each: float  # trial
    algebra: float
    memory: int

    @property
    def seconds(self) -> float:
        return self.once + self.each + self.algebra


def costs_of(plan: Plan, context: FitContext, fit: FitCost, pace: float) -> MergeCosts:
    """The merge itself, its method's `fit`, and any refining."""
    merge, keys = estimate(plan), context.settings
    once, each, copies = fit.shared_seconds, merge.streaming_seconds, fit.model_copies
    if keys.batchnorm:
        each += _BATCHNORM * input_count(context) * pace
    others = fit.memory
    if (distill := keys.distill) and context.language_teachers:
        teaching = input_count(context, distill.samples) * pace * WRITING
        steps = (distill.most_steps or math.inf) * distill.batch_size * BACKWARD * pace
        once += min(teaching + steps, distill.seconds or math.inf)
        others = max(others, lora_distilling_bytes(context))
    elif distill:
        teaching = input_count(context, distill.samples) * pace
        step = distill.batch_size * BACKWARD * pace + 2 * sweep_seconds(context)
        once += min(teaching + (distill.most_steps or math.inf) * step, distill.seconds or math.inf)
        copies = max(copies, distilling_copies(context))
    memory = memory_with(context, copies) + merge.most_memory + others
    return MergeCosts(once, each, merge.algebra_seconds + fit.seconds, memory)


def distilling_copies(context: FitContext) -> float:
    """In float32: a step's gradients, their sum, two moments, the weights' mean, and the axes."""
    from weightsmith.fusion.live.soap import axes_size

    return 5 + sum(map(axes_size, context.module.parameters())) / parameter_count(context)


def least_squares_bytes(context: FitContext) -> int:
    """A block's activations for all the tokens, and a few matrices of its widest layer."""
    from weightsmith.fusion.language.refining import FITTED_TOKENS

    widest = max((max(shape) for shape in _matrix_shapes(context)), default=0)
    return 4 * widest * (4 * FITTED_TOKENS + 5 * widest)


def lora_distilling_bytes(context: FitContext) -> int:
    """The activations of one pass, and the factors with their gradients, means and Adam's state."""
    from weightsmith.fusion.language.answers import PASS_TOKENS
    from weightsmith.fusion.language.lora_distilling import KEPT_BYTES, RANK

    widths = sum(map(sum, _matrix_shapes(context)))
    return min(4 * widths * PASS_TOKENS, KEPT_BYTES) + 4 * 6 * RANK * widths


def _matrix_shapes(context: FitContext) -> list[tuple[int, ...]]:
    from weightsmith.fusion.live.grams import linear_layers

    module = context.module
    layers = linear_layers(module, dict(module.named_parameters())).values()
    head = module.get_output_embeddings()
    return [tuple(x.module.weight.shape) for x in layers if x.module is not head]


def input_count(context: FitContext, samples: int | None = None) -> int:
    """Of all the experts together."""
    return sum(context.size(task, samples) for _, task in context.teachers())


def parameter_count(context: FitContext) -> int:
    return sum(x.numel() for x in context.module.parameters())


def sweep_seconds(context: FitContext) -> float:
    return _SECONDS_A_WEIGHT * parameter_count(context)


def memory_with(context: FitContext, copies: float) -> int:
    """Of the process, with so many more copies of the model in float32."""
    memory = resident_bytes() + int(4 * parameter_count(context) * copies)
    if copies:
        memory += widening_bytes(context)
    return memory


def widening_bytes(context: FitContext) -> int:
    """What `context.load` adds, by making a model that is held in 16 bits float32."""
    from weightsmith.models.narrow import narrow_tensors

    return sum(4 * x.numel() - x.nbytes for x in narrow_tensors(context.module))
