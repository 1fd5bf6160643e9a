"""One workload of profiler_accuracy.py: an ordinary training script that times its own loop.

    python benchmarks/profiler_workload.py JSON

Costs are amounts of work or sleep, never times to spin for, so they stretch when cores are short.
"""

import hashlib
import io
import json
import os
import random
import sys
import tempfile
import time
import warnings

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

BLOCK = bytes(20_000)


def python_work(units):
    return sum(n * n for n in range(int(100 * units)))


def native_work(units):
    for _ in range(round(units)):
        hashlib.md5(BLOCK).digest()


def photo():
    pixels = np.random.default_rng(0).integers(0, 255, (24, 24, 3), np.uint8)
    Image.fromarray(pixels).resize((192, 192)).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def image_work(units, encoded=photo()):  # noqa: B008
    for _ in range(round(units)):
        Image.open(io.BytesIO(encoded)).resize((64, 64))


WORK = {"python": python_work, "native": native_work, "image": image_work}


class Augment:
    def __init__(self, kind, units):
        self.kind, self.units = kind, units

    def __call__(self, x):
        WORK[self.kind](self.units)
        return x


class Samples(torch.utils.data.Dataset):
    def __init__(self, w, count, slow=True):
        self.w, self.count, self.slow = w, count, slow
        self.transform = Augment(w["work"], w["units"]) if slow and w["units"] else None
        self.inputs = torch.randn(64, w["features"])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        w, x = self.w, self.inputs[index % 64].clone()
        if self.slow and w["sleep"]:
            time.sleep(w["sleep"] * (0.5 + random.Random(index).random()))
        if self.slow and w["stall"] and index % w["stall_one_in"] == 0:
            time.sleep(w["stall"])
        return self.transform(x) if self.transform else x, index % 10


class OpenFiles:
    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, worker):
        time.sleep(self.seconds)


class Net(nn.Module):
    """`device` is a sleep, as of a host that waits for an accelerator. `ballast` is only stored."""

    def __init__(self, w):
        super().__init__()
        self.device_seconds, self.repeats, self.is_conv = w["device"], w["repeats"], w["conv"]
        self.middle = nn.Conv2d(16, 16, 3, padding=1) if self.is_conv else nn.Linear(256, 256)
        self.first, self.last = nn.Linear(64, 4096), nn.Linear(256, 10)
        self.wide = nn.Parameter(torch.zeros(w["gradients"])) if w["gradients"] else None
        self.register_buffer("ballast", torch.zeros(w["ballast"]))

    def forward(self, x):
        time.sleep(self.device_seconds)
        x = self.first(x[:, :64]).view((-1, 16, 16, 16) if self.is_conv else (-1, 16, 256))
        for _ in range(self.repeats):
            x = x + 0.1 * torch.relu(self.middle(x))
        x = self.last(x.view(-1, 16, 256).mean(1))
        return x if self.wide is None else x + self.wide[0]


def store_state(model, folder, seconds):
    torch.save(model.state_dict(), f"{folder}/model.pt")


def save_checkpoint(model, folder, seconds):
    torch.save(model.state_dict(), f"{folder}/model.pt")
    time.sleep(seconds)  # a copy to a slow store


def log_metrics(loss, w):
    time.sleep(w["log_sleep"])
    python_work(w["log_units"])


def script(w, folder):
    model = net = Net(w)
    if w["ranks"] > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = torch.optim.SGD([x for x in net.parameters() if x is not net.wide], lr=1e-3)
    settings = {"num_workers": w["num_workers"]}
    if w["num_workers"]:
        settings |= {key: w[key] for key in ("prefetch_factor", "persistent_workers")}
        settings |= {"multiprocessing_context": w["start"], "worker_init_fn": OpenFiles(w["boot"])}
    loader = DataLoader(Samples(w, w["batches"] * w["batch"]), w["batch"], True, **settings)
    held_out = DataLoader(Samples(w, w["eval_batches"] * w["batch"], slow=False), w["batch"])
    tensors = torch.randn(w["eval_batches"], w["batch"], 64)
    if w["board"]:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(folder)
    step, started = 0, time.perf_counter()
    for _ in range(w["epochs"]):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            model.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % w["log.every_steps"] == 0:
                log_metrics(loss.item(), w)
                for _ in range(w["board"]):
                    board.add_histogram("weights", net.first.weight[:512], step)
            if step % w["evaluate.every_steps"] == 0:
                model.eval()
                with torch.no_grad():
                    for batch in held_out if w["eval_loader"] else tensors:
                        net(batch[0] if w["eval_loader"] else batch)
                model.train()
            if step % w["checkpoint.every_steps"] == 0:
                (save_checkpoint if w["save_sleep"] else store_state)(net, folder, w["save_sleep"])
    return (time.perf_counter() - started) / step


def trainer(w, folder):
    import weightsmith as ws

    class Clock(ws.Hook):
        def on_epoch_start(self, run):
            vars(self).setdefault("started", time.perf_counter())

        def on_step_end(self, run):
            self.ended = time.perf_counter()

    class Task(ws.Task):
        def loss(self, output, batch):
            return nn.functional.cross_entropy(output, batch[1])

    data = {"train": Samples(w, w["batches"] * w["batch"])}
    data["valid"] = Samples(w, w["eval_batches"] * w["batch"], slow=False)
    keys = {key: w[key] for key in ("num_workers", "prefetch_factor", "persistent_workers")}
    run = ws.train(
        {"loaders": {"train": keys | {"batch_size": w["batch"]}, "valid": {"num_workers": 0}}},
        *(f"{x}.every_steps={w[f'{x}.every_steps']}" for x in ("log", "evaluate", "checkpoint")),
        f"stop.max_epochs={w['epochs']}",
        model=Net(w),
        task=Task(data),
        optimizer={"type": "sgd", "lr": 1e-3},
        hooks=[clock := Clock()],
        out=w.get("out") or folder,
        quiet=True,
    )
    return (clock.ended - clock.started) / run.step


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    workload = json.loads(sys.argv[1])
    torch.set_num_threads(workload["threads"])
    with tempfile.TemporaryDirectory() as scratch:
        seconds = (trainer if workload["trainer"] else script)(workload, scratch)
    if os.environ.get("RANK", "0") == "0":
        print(seconds)
