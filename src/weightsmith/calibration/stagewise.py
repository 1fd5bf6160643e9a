"""RegMean++'s statistics: each layer's inputs come through the merged layers before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby

import torch
from torch import nn

from weightsmith.calibration.filters import layer_of
from weightsmith.calibration.grams import gather_grams, linear_layers
from weightsmith.calibration.lab import Feed, Lab
from weightsmith.merging.statistics import Kind, as_checkpoint
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.engine import running
from weightsmith.weights.spilling import Spool
from weightsmith.weights.tensor import LazyTensor

Statistics = dict[str, Checkpoint]  # by expert


def stagewise_grams(
    lab: Lab, feeds: Mapping[str, Sequence[Feed]], merge: Callable[[Statistics], Checkpoint]
) -> Statistics:
    """`feeds` are by expert. `merge` is RegMean, which averages what has no statistics yet."""
    grams: dict[str, dict[str, LazyTensor]] = {expert: {} for expert in feeds}
    transposed: set[str] = set()

    def so_far() -> Statistics:
        return {x: as_checkpoint(Kind.GRAM, own, transposed) for x, own in grams.items()}

    merged_names = {x: name for name, x in lab.weights(merge(so_far())).items()}
    stages, each_runs_once = _stages(lab, [x for own in feeds.values() for x in own], merged_names)
    done: dict[torch.Tensor, LazyTensor] = {}
    spool = Spool()
    for stage, following in zip(stages, [*stages[1:], None], strict=True):
        for expert, own in feeds.items() if any(x.may_be_linear for x in stage) else ():
            stored = lab.models[expert]
            names = {x: name for name, x in lab.weights(stored).items()}
            layers = linear_layers(lab.module, {name: x for x, name in names.items()})
            modules = {x.module for x in stage}
            layers = {name: layer for name, layer in layers.items() if layer.module in modules}
            for x, values in done.items():
                x.data.copy_(values.torch())
            until = following[0].module if following and each_runs_once else None
            grams[expert] |= gather_grams(lab, own, layers, until)
            transposed |= {name for name, layer in layers.items() if layer.is_transposed}
        merged = merge(so_far())
        with running():
            for x in (x for part in stage for x in part.tensors):
                done[x] = spool.keep(merged[merged_names[x]])
    return so_far()


class _Part:
    def __init__(self, module: nn.Module, names: Mapping[torch.Tensor, str]) -> None:
        own = *module.parameters(recurse=False), *module.buffers(recurse=False)
        self.module, self.tensors = module, [x for x in own if x in names]
        self.layer = layer_of(names[self.tensors[0]]) if self.tensors else ""
        is_table = isinstance(module, nn.Embedding)
        self.may_be_linear = not is_table and any(x.ndim > 1 for x in self.tensors)


def _stages(
    lab: Lab, feeds: Sequence[Feed], names: Mapping[torch.Tensor, str]
) -> tuple[list[list[_Part]], bool]:
    """The modules that have weights, in the order in which they run, by numbered layer."""
    parts = {x: part for x in lab.module.modules() if (part := _Part(x, names)).tensors}
    calls: list[nn.Module] = []
    with ExitStack() as stack, lab.running(feeds[0]) as run:
        for module in parts:
            stack.enter_context(module.register_forward_pre_hook(lambda x, _: calls.append(x)))
        run(feeds[0].batches[0])
    # Some run only on other inputs, as the experts of a mixture do. They stay with their layer.
    places = {layer: n for n, layer in enumerate(dict.fromkeys(parts[x].layer for x in calls))}
    ordered = [parts[x] for x in dict.fromkeys([*calls, *parts])]
    ordered.sort(key=lambda part: places.get(part.layer, len(places)))
    ran = [layer for layer, _ in groupby(parts[x].layer for x in calls)]
    return [list(x) for _, x in groupby(ordered, lambda part: part.layer)], ran == list(places)
