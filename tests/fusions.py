"""Small experiments whose experts are given, for the merges that use data."""

import copy

import torch
from torch import nn

import tiny
import weightsmith as ws

TASKS = "left", "right"


def network(*, normed=False):
    torch.manual_seed(0)
    first, second = (nn.BatchNorm1d(8) if normed else nn.Identity() for _ in range(2))
    layers = nn.Linear(4, 8), first, nn.Tanh(), nn.Linear(8, 8), second, nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).eval()


def task_for(expert, seed, sizes=(96, 60, 60)):
    """Its inputs lie apart from the other task's, and its expert is always right."""
    generator, data = torch.Generator().manual_seed(seed), {}
    for split, count in zip(("train", "valid", "test"), sizes, strict=True):
        inputs = torch.randn(count, 4, generator=generator) + 1.5 * (-1) ** seed
        data[split] = torch.utils.data.TensorDataset(inputs, expert(inputs).argmax(1))
    return {"type": "classification", "data": data, "labels": [0, 1, 2], "expert": expert}


def experiment(base=None, **sizes):
    base = base or network()
    experts = (tiny.tuned(base, seed, scale=0.4) for seed in (1, 2))
    tasks = {
        x: task_for(own, n, **sizes) for n, (x, own) in enumerate(zip(TASKS, experts, strict=True))
    }
    return {"base": base, "tasks": tasks, "evaluate": {"resamples": 0}}


def run(keys, out, **merges):
    results = ws.run(out=out, quiet=True, merges=merges, **keys)
    assert not results.failures
    return results


def expert_of(keys, task):
    return keys["tasks"][task]["expert"]


def data_of(keys, task, split="train"):
    return keys["tasks"][task]["data"][split].tensors


def live(keys, weights):
    return ws.load(weights).load_into(copy.deepcopy(keys["base"]))


def accuracy(keys, model, split="valid"):
    pairs = (data_of(keys, task, split) for task in TASKS)
    return sum((model(x).argmax(1) == y).double().mean().item() for x, y in pairs) / 2
