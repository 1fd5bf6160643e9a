"""What the profiler costs: microseconds for a span, and for a step of about 10 ms.

    python benchmarks/profiler_cost.py

A whole step varies by far more than that cost, so the model's own time is measured in each step and
taken away. What is left, which is fetching a batch of 32 samples with two transforms and the loop's
own work, is compared with and without the profiler, in turns, on caches that the model has used.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import weightsmith as ws

STEPS, TURNS = 25, 40
clock = time.perf_counter


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.transforms = [abs, float]

    def __len__(self):
        return 32 * STEPS

    def __getitem__(self, index):
        for transform in self.transforms:
            index = transform(index)
        return index


def model_of(seconds):
    """Matrix products for a third of that time. It returns how long they took."""
    x = torch.randn(256, 256)

    def run():
        started = clock()
        while clock() - started < seconds / 3:
            x @ x
        return clock() - started

    return run


def pass_over(loader, body):
    """What each step takes beside the model."""
    rests, last = [], clock()
    for _ in loader:
        own = body()
        rests.append((now := clock()) - last - own)
        last = now
    return rests[1:]


def difference(plain, profiled):
    """The median, over the turns, of the difference between their means."""
    means = [[statistics.fmean(x()) for x in (plain, profiled)] for _ in range(TURNS)]
    return 1e6 * statistics.median(b - a for a, b in means)


def span_cost():
    def each(span):
        started = clock()
        for _ in range(20_000):
            with span:
                pass
        return [(clock() - started) / 20_000]

    span = ws.Profiler().span("work")
    return difference(lambda: each(contextlib.nullcontext()), lambda: each(span))


def loop_cost():
    """As in our trainer: a timed loader, three spans and a step."""
    model, profiler = model_of(0.01), ws.Profiler()
    loader = torch.utils.data.DataLoader(Samples(), 32)
    spans = [profiler.span(name) for name in ("forward", "backward", "optimizer")]

    def profiled():
        own = 0
        for span in spans:
            with span:
                own += model()
        profiler.step()
        return own

    with profiler:
        timed = profiler.loader(loader)
        return difference(
            lambda: pass_over(loader, lambda: model() + model() + model()),
            lambda: pass_over(timed, profiled),
        )


def script(orders):
    """A training script that takes a pass whenever it is told to."""
    model, weight = model_of(0.03), torch.zeros(1, requires_grad=True)
    optimizer, loader = torch.optim.SGD([weight]), torch.utils.data.DataLoader(Samples(), 32)

    def step():
        own = model()
        weight.backward()
        optimizer.step()
        return own

    for _ in orders:
        others = time.process_time() - time.thread_time()
        rests = pass_over(loader, step)
        # The thread that samples and saves holds the interpreter's lock, so its time counts too.
        others = (time.process_time() - time.thread_time() - others) / STEPS
        print(json.dumps([rest + others for rest in rests]), flush=True)


def script_cost(warm_up):
    def turn(process):
        process.stdin.write("\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        plain, profiled = (
            stack.enter_context(subprocess.Popen([sys.executable, *x, __file__, "-"], **pipes))
            for x in ([], ["-m", "weightsmith", "profile", "-q", "--out", out])
        )
        turn(plain), turn(profiled)
        time.sleep(warm_up)
        return difference(lambda: turn(plain), lambda: turn(profiled))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["-"]:
        script(sys.stdin)
    else:
        print(f"A span: {span_cost():.1f} us")
        print(f"A step, with a loader and three spans: {loop_cost():.0f} us", flush=True)
        print(f"A step under `weightsmith profile`, in the first 20 s: {script_cost(0):.0f} us")
        print(f"The same after 30 s: {script_cost(30):.0f} us")
