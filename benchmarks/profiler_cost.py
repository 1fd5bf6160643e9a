"""What the profiler costs: microseconds for a span, and for a step of about 10 ms.

    python benchmarks/profiler_cost.py

A whole step varies by far more than that cost. So each step times its own forward pass, backward
pass and update, and takes that away. What is left, which is fetching 32 samples with two transforms
and the loop's own work, is compared in turns between a process with the profiler and one without.
The time of any other thread counts too. Under `weightsmith profile`, the hooks lie within the
backward pass and the update, so there those two are of one number, and are left in.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import weightsmith as ws

STEPS, TURNS = 100, 12
clock = time.perf_counter


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms = [lambda x: x + 1, lambda x: x / 2]

    def __len__(self):
        return 32 * STEPS

    def __getitem__(self, index):
        for transform in self.transforms:
            index = transform(index)
        return index


def parts_of_a_step():
    layers = [x for _ in range(4) for x in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model, x, held = torch.nn.Sequential(*layers), torch.randn(256, 256), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def forward():
        held["loss"] = model(x).sum()

    def forward_only():
        with torch.no_grad():
            model(x), model(x), model(x)

    return (forward, lambda: held["loss"].backward(), optimizer.step), forward_only


def timed(function):
    started = clock()
    function()
    return clock() - started


def serve(mode):
    """Take a pass whenever told to, and print what a step took beside its parts, and in all."""
    parts, forward_only = parts_of_a_step()
    loader, profiler = torch.utils.data.DataLoader(Samples(), 32), ws.Profiler()
    spans = [contextlib.nullcontext()] * 3
    if mode == "spans":
        profiler.start()
        loader = profiler.loader(loader)
        spans = [profiler.span(name) for name in ("forward", "backward", "optimizer")]
    weight = torch.zeros(1, requires_grad=True)
    small = torch.optim.SGD([weight])
    for _ in sys.stdin:
        others, own, started = time.process_time() - time.thread_time(), 0, clock()
        for _ in loader:
            if mode == "script":
                own += timed(forward_only)
                weight.backward()
                small.step()
                continue
            for span, part in zip(spans, parts, strict=True):
                with span:
                    own += timed(part)
            if mode == "spans":
                profiler.step()
        whole, others = clock() - started, time.process_time() - time.thread_time() - others
        print((whole - own + others) / STEPS, whole / STEPS, flush=True)


def compare(title, *commands):
    def turn(process):
        process.stdin.write("\n")
        process.stdin.flush()
        return [float(x) for x in process.stdout.readline().split()]

    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        both = [
            stack.enter_context(subprocess.Popen([sys.executable, *x], **pipes)) for x in commands
        ]
        for when in "in its first 30 s", "after that":
            turns = [[turn(process) for process in both] for _ in range(TURNS)]
            cost = statistics.median(profiled[0] - plain[0] for plain, profiled in turns)
            step = statistics.median(plain[1] for plain, _ in turns)
            print(f"{title}, {when}: {1e6 * cost:.0f} us of {1000 * step:.1f} ms", flush=True)


def span_cost():
    def loop():
        for _ in range(20_000):
            with span:
                pass

    span = ws.Profiler().span("work")
    return statistics.median(timed(loop) for _ in range(15)) / 20_000


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:
        print(f"A span, in a tight loop: {1e6 * span_cost():.1f} us", flush=True)
        compare("A step with a loader and three spans", [__file__, "plain"], [__file__, "spans"])
        with tempfile.TemporaryDirectory() as out:
            command = ["-m", "weightsmith", "profile", "-q", "--out", out]
            script = [__file__, "script"]
            compare("A step under `weightsmith profile`", script, command + script)
