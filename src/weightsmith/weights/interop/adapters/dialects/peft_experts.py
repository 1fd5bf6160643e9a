"""peft's `target_parameters`: the factors of all the experts of a layer, in one pair of tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.weights.interop.adapters.adapter import MERGE_IN_PEFT
from weightsmith.weights.interop.adapters.changes import LoraChange
from weightsmith.weights.interop.adapters.dialects.peft_settings import listed
from weightsmith.weights.interop.adapters.experts import FUSED_EXPERT
from weightsmith.weights.interop.adapters.factors import Transposed, rows_of, stacked
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.tensor.structure import View

# peft wraps a module once for each parameter, in the order in which the module declares them. Its
# files do not name the parameters, so the first is known only by lying innermost.
_ORDER = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
_WRAPPER = ".base_layer"


def owner_of(module: str) -> str:
    return re.sub(r"(\.base_layer)+$", "", module)


def targeted_parameters(owner: str, settings: Json) -> list[str]:
    """The parameters that the config names, if this module has such."""
    found = set()
    for target in listed(settings, "target_parameters"):
        parameter = target.rpartition(".")[2]
        if f".{owner}.{parameter}".endswith(f".{target}"):
            found.add(parameter)
    return ["weight"] if "weight" in found else sorted(found)


def wrappers(owner: str, parameters: list[str]) -> dict[str, str]:
    """The parameter that each name in the file stands for."""
    if len(parameters) > 1:
        if not set(parameters) <= set(_ORDER):
            raise InputError(
                f"It targets {listing(parameters)} of {owner}, and does not tell which factors "
                f"belong to which. {MERGE_IN_PEFT}"
            )
        parameters = sorted(parameters, key=_ORDER.index, reverse=True)
    return {owner + _WRAPPER * depth: name for depth, name in enumerate(parameters)}


def each_expert(name: str, pair: LoraChange, rank: int) -> dict[str, LoraChange]:
    """`a` has the experts one after another, and `b` has them interleaved."""
    count, outputs = pair.rank // rank, pair.b.shape[0]
    by_expert = Transposed(View(pair.b, (outputs * rank, count)))
    return {
        f"{name}[{number}]": LoraChange(
            rows_of(pair.a, range(number * rank, (number + 1) * rank)),
            View(by_expert, (outputs, rank), number * outputs * rank),
            scale=pair.scale,
        )
        for number in range(count)
    }


def by_parameter(loras: Mapping[str, LoraChange]) -> dict[str, list[LoraChange]]:
    """The experts of each fused tensor in their order, padded to one rank."""
    groups: dict[str, dict[int, LoraChange]] = {}
    for module, lora in loras.items():
        if match := FUSED_EXPERT.fullmatch(module):
            name = f"{match['owner']}.{match['parameter']}"
            groups.setdefault(name, {})[int(match["number"])] = lora
    return {name: in_order(name, experts) for name, experts in groups.items()}


def in_order(name: str, experts: Mapping[int, LoraChange]) -> list[LoraChange]:
    shapes = {expert.shape for expert in experts.values()}
    if set(experts) != set(range(len(experts))) or len(shapes) > 1:
        raise InputError(f"It changes only some of the experts in {name}, or not all alike.")
    rank = max(expert.rank for expert in experts.values())
    return [experts[number].padded(rank) for number in range(len(experts))]


def all_experts(experts: list[LoraChange]) -> LoraChange:
    """The inverse of `each_expert`."""
    count, rank, (outputs, inputs) = len(experts), experts[0].rank, experts[0].shape
    a = stacked([expert.a for expert in experts], (count * rank, inputs))
    b = Transposed(stacked([expert.b for expert in experts], (count, outputs * rank)))
    return LoraChange(a, View(b, (outputs, rank * count)), scale=experts[0].scale)
