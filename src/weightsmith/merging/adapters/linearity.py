"""What a recipe's methods do with the base: keep it, scale it, or look at its weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from weightsmith.diagnostics.errors import InputError
from weightsmith.merging.adapters.terms import is_one, terms_of
from weightsmith.merging.architecture.layers import in_layer
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.averages import Expo, Linear, Passthrough
from weightsmith.merging.methods.method import Base, BuiltinMethod, needs_of
from weightsmith.merging.methods.selective import ArceeFusion
from weightsmith.merging.methods.spherical import Karcher, Slerp
from weightsmith.merging.methods.task_vectors import TaskArithmetic
from weightsmith.merging.planning.stage import StagePlan
from weightsmith.merging.recipe.schema import Recipe
from weightsmith.weights.engine.engine import forgetting, running
from weightsmith.weights.tensor.lazy import LazyTensor

_LINEAR = (Linear, TaskArithmetic, Passthrough, Expo)
_OF_WHOLE_WEIGHTS = (Slerp, Karcher, ArceeFusion)


def is_linear(recipe: Recipe) -> bool:
    """Whether the result is a weighted sum of the inputs, with weights that the recipe gives."""
    return METHODS[recipe.merge_method] in _LINEAR


def adds_to_base(recipe: Recipe) -> bool:
    """Whether the result is the base and something that follows from the deltas alone."""
    method = METHODS[recipe.merge_method]
    if is_linear(recipe):
        return True
    # Nothing is known of what a plugin does.
    if not issubclass(method, BuiltinMethod) or method in _OF_WHOLE_WEIGHTS:
        return False
    if method.base is Base.OPTIONAL and recipe.base_model is None:
        return False
    return method.base is not Base.ORDINARY and needs_of(method).statistics is None


def stored_copies(stages: Sequence[StagePlan]) -> dict[LazyTensor, LazyTensor]:
    """A stage that is read often is stored for a while. These are the tensors behind that."""
    copies = {}
    for stage in stages:
        for outcome in stage.outcomes:
            given = stage.checkpoint.get(outcome.name)
            if given and outcome.tensor and given.inputs == (outcome.tensor,):
                copies[given] = outcome.tensor
    return copies


def check_layers_stay(stages: Sequence[StagePlan]) -> None:
    for stage in stages:
        where = stage.stage.document.where()
        for outcome in stage.outcomes:
            if any(name != outcome.name for _, name in outcome.inputs):
                raise InputError(
                    f"{where}: The slices move other layers to {outcome.name}, and an adapter "
                    "cannot add, remove or move layers. Merge without --adapter."
                )
        names = stage.inputs.reference_model.tensors
        if gone := [name for name in names if in_layer(name) and name not in stage.checkpoint]:
            raise InputError(
                f"{where}: The result lacks {gone[0]}, and an adapter cannot add, remove or move "
                "layers. Merge without --adapter."
            )


def check_base_is_kept(stages: Sequence[StagePlan]) -> None:
    """Each model holds the base once, and so must the result."""
    shares: dict[LazyTensor, float] = {}  # of the earlier stages' tensors
    copies = stored_copies(stages)
    with running():
        for stage in stages:
            for name, share in _shares(stage, shares, copies):
                shares[stage.checkpoint[name]] = share
                if stage is stages[-1] and not is_one(share):
                    raise _scaling_refusal(stage, name, share)


def _shares(
    stage: StagePlan, known: dict[LazyTensor, float], copies: dict[LazyTensor, LazyTensor]
) -> Iterator[tuple[str, float]]:
    inputs = {x for model in stage.inputs.everyone for x in model.tensors.values()}
    for name, tensor in stage.checkpoint.items():
        if is_linear(stage.stage.recipe):
            with forgetting():
                terms = terms_of(tensor, inputs, copies)
            yield name, sum(weight * known.get(x, 1) for x, weight in terms.items())
            continue
        for x in copies.get(tensor, tensor).inputs:
            if not is_one(known.get(x, 1)):
                raise _scaling_refusal(stage, name, known[x])


def _scaling_refusal(stage: StagePlan, name: str, share: float) -> InputError:
    return InputError(
        f"{stage.stage.document.where('merge_method')}: The weights would multiply the base itself "
        f"by {share:.7g} ({name}), and an adapter can only add to it. To weigh the adapters alone, "
        "use `merge_method: task_arithmetic`. Or else let the weights sum to 1."
    )
