"""Small training runs, and ways to look at them."""

import json
import random
from pathlib import Path

import numpy as np
import torch

import tiny
import weightsmith as ws


class Noisy(torch.utils.data.Dataset):
    """Draws from every kind of generator, and notes which samples were read."""

    def __init__(self, count=14):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.own = np.random.default_rng()
        self.read = []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.randn(4) + random.random() + np.random.rand() + self.own.random()
        return self.inputs[index] + 0.1 * noise, index % 3


class Call(ws.Hook):
    """`Call(on_step_end=function)`."""

    def __init__(self, **events):
        vars(self).update(events)


def stop_at(step):
    return Call(on_step_end=lambda run: run.step == step and run.stop())


def points(count=24):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 4, generator=generator)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def train(out, *overrides, **keys):
    config = {
        "model": {"type": "mlp", "sizes": [4, 8, 3]},
        "task": {"type": "classification", "data": points()},
        "loaders": {"train": {"batch_size": 4, "num_workers": 0}},
        "optimizer": {"type": "adamw", "lr": 0.01},
        "log": {"every_steps": 1},
    }
    return ws.train(config, *overrides, out=out, quiet=True, **keys)


def lines(out, phase=None):
    """The lines of metrics.jsonl, without their versions and times."""
    found = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    kept = [line for line in found if phase in (None, line["phase"])]
    assert all(line.pop("format") == 1 and line.pop("time") > 0 for line in kept)
    return kept


def weights(out):
    return {name: x.numpy().tobytes() for name, x in tiny.tensors_in(Path(out, "model")).items()}


def checkpoints(out):
    return sorted(path.name for path in Path(out, "checkpoints").iterdir())


def gradient(out, *overrides, **keys):
    """The first step's, as one vector."""
    found = []

    def keep(run):
        found.extend(x.grad.flatten().clone() for x in run.model.parameters() if x.grad is not None)

    train(out, "stop.max_steps=1", *overrides, hooks=[Call(after_backward=keep)], **keys)
    return torch.cat(found)
