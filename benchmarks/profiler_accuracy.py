"""Score the profiler on workloads with planted faults, against really making each change.

    python benchmarks/profiler_accuracy.py [--seed 100] [--each 3] [--kinds KIND ...]

Each workload is drawn from the seed, and profiled once. The best advice, and for a loader one more
change that is drawn at random, are then run without the profiler and timed by the script's own
clock. Seeds below 100 were used to build the model, and are not for scoring it.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import profiler_workload as workload
import torch

import weightsmith as ws

NEVER = 10**6
PLAIN = {"trainer": False, "ranks": 1, "threads": 1, "batch": 8, "features": 256, "start": "fork"}
PLAIN |= {"num_workers": 0, "prefetch_factor": 2, "persistent_workers": False, "boot": 0}
PLAIN |= {"work": "python", "units": 0, "sleep": 0, "stall": 0, "stall_one_in": 1, "device": 0}
PLAIN |= {"repeats": 0, "conv": False, "gradients": 0, "ballast": 0, "save_sleep": 0, "board": 0}
PLAIN |= {"eval_batches": 2, "eval_loader": True, "log_sleep": 0, "log_units": 0, "epochs": 2}
PLAIN |= {"log.every_steps": 50, "evaluate.every_steps": NEVER, "checkpoint.every_steps": NEVER}


def timed(function, *arguments):
    times = []
    for _ in range(7):
        started = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


class Maker:
    """Sizes each fault in this machine's seconds. `step` is the time of the model's own work."""

    def __init__(self):
        torch.set_num_threads(1)
        self.unit = {kind: timed(work, 20) / 20 for kind, work in workload.WORK.items()}
        self.layer = {}
        for conv in False, True:
            net = workload.Net(PLAIN | {"repeats": 8, "conv": conv})
            self.layer[conv] = timed(lambda n: n(torch.ones(8, 64)).sum().backward(), net) / 8
        with tempfile.TemporaryDirectory() as folder:
            self.save = timed(torch.save, torch.zeros(5_000_000), f"{folder}/x") / 5_000_000

    def make(self, kind, rng):
        self.rng, self.step = rng, rng.uniform(0.010, 0.028)
        conv = rng.random() < 0.5
        self.w = w = PLAIN | {"conv": conv, "features": rng.choice([256, 256, 3 * 64 * 64])}
        if rng.random() < 0.3 and kind not in ("two threads", "gradients"):
            w["device"] = self.step - 0.002
        else:
            w["repeats"] = round(self.step / self.layer[conv])
        cause, seconds = getattr(self, kind.replace(" ", "_"))()
        if seconds:
            w["batches"] = max(round(rng.uniform(3, 4) / seconds / w["epochs"]), 20)
        return cause, w

    def _fault(self):
        return self.step * self.rng.uniform(0.8, 3)

    def _load(self, seconds, share_of_cpu, work=None):
        work, each = work or self.rng.choice(list(self.unit)), seconds / self.w["batch"]
        units = each * share_of_cpu / self.unit[work]
        self.w |= {"work": work, "units": units, "sleep": each * (1 - share_of_cpu)}

    def slow_disk(self):
        self.w |= {"trainer": self.rng.random() < 0.3}
        self._load(fault := 1.5 * self._fault(), 0)
        return "data", self.step + fault

    def few_workers(self):
        workers = self.rng.choice([1, 2])
        self.w |= {"num_workers": workers, "trainer": self.rng.random() < 0.3}
        self._load(workers * (step := self.step + self._fault()), self.rng.choice([0, 0.15]))
        return "data", step

    def python_transform(self, work="python"):
        self.w |= {"trainer": self.rng.random() < 0.3}
        self._load(fault := self._fault(), 1, work)
        return "data", self.step + fault

    def native_transform(self):
        return self.python_transform(self.rng.choice(["native", "image"]))

    def disk_and_cpu(self):
        self._load(fault := 1.5 * self._fault(), self.rng.uniform(0.3, 0.7))
        return "data", self.step + fault

    def two_threads(self):
        self.w |= {"threads": 2}
        self._load(fault := self._fault(), self.rng.choice([0.1, 0.5, 1]))
        return "data", self.step / 2 + fault

    def restarts(self):
        batches = self.rng.randint(5, 12)
        boot = self._fault() * batches
        epochs = max(round(3.5 / (boot + batches * self.step)), 5)
        self.w |= {"num_workers": self.rng.choice([1, 2]), "boot": boot}
        self.w |= {"batches": batches, "epochs": epochs}
        self._load(self.step / 3, 0.3)
        return "data", None

    def spawned_workers(self):
        self.w |= {"num_workers": 1, "start": "spawn", "epochs": 3, "batches": 40}
        self._load(self.step / 3, 0.3)
        return "data", None

    def stalls(self):
        one_in = self.rng.choice([6, 8, 12])
        self.w |= {"num_workers": self.rng.choice([1, 2]), "prefetch_factor": 1}
        self.w |= {"stall": (self.step + self._fault()) * one_in * self.w["num_workers"] * 0.8}
        self.w |= {"stall_one_in": one_in * 8, "batches": 8 * one_in, "epochs": 2}
        return "data", None

    def saving(self, fault=None):
        every, fault = self.rng.choice([2, 3, 5, 10]), fault or self._fault()
        self.w |= {"checkpoint.every_steps": every}
        if self.rng.random() < 0.5:
            self.w |= {"save_sleep": fault * every}
        else:
            self.w |= {"ballast": min(int(fault * every / self.save), 40_000_000)}
        return "checkpoint", self.step + fault

    def evaluating(self):
        every, fault = self.rng.choice([3, 5, 10]), self._fault()
        forward = self.step * (1 if self.w["device"] else 0.35)
        self.w |= {"evaluate.every_steps": every, "eval_batches": round(fault * every / forward)}
        self.w |= {"eval_loader": self.rng.random() < 0.6, "trainer": self.rng.random() < 0.3}
        return "evaluation", self.step + fault

    def logging(self):
        every, fault = self.rng.choice([1, 1, 2, 5]), self._fault() / 2
        seconds = fault * every
        options = {"log_sleep": seconds}, {"log_units": seconds / self.unit["python"]}
        options += ({"board": max(round(seconds / 0.002), 1)},)
        self.w |= {"log.every_steps": every} | self.rng.choice(options)
        return "logging", self.step + fault

    def gradients(self):
        self.w |= {"ranks": 2, "gradients": self.rng.randint(4, 8) * 1_000_000}
        self.w |= {"repeats": self.w["repeats"] // 4}
        return "communication", 0.06

    def two_faults(self):
        large, small = self.step * self.rng.uniform(1.5, 3), self.step * self.rng.uniform(0.3, 0.6)
        is_data = self.rng.random() < 0.5
        self._load(large if is_data else small, self.rng.choice([0, 0.5]))
        self.saving(small if is_data else large)
        return "data" if is_data else "checkpoint", self.step + large + small

    def healthy(self):
        self.w |= {"trainer": self.rng.random() < 0.3, "threads": self.rng.choice([1, 2])}
        self.w |= {"evaluate.every_steps": 100, "checkpoint.every_steps": 100}
        return "compute", self.step

    def healthy_workers(self):
        self.w |= {"num_workers": self.rng.choice([1, 2]), "persistent_workers": True}
        self.w |= {"repeats": self.w["repeats"] * 2, "device": self.w["device"] * 2}
        self._load(self.step, self.rng.choice([0, 0.3, 0.6]))
        return "compute", 2 * self.step


KINDS = [x.replace("_", " ") for x in vars(Maker) if not x.startswith("_") and x != "make"]


def run(w, out=None):
    """The script's own step time. With `out`, it is profiled."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={w['ranks']}"]
    profiler = ["-m", "weightsmith", "profile", "-q", "--out", out] if out else []
    command = [*profiler * (not w["trainer"]), *launcher * (w["ranks"] > 1), workload.__file__]
    command = [sys.executable, *command, json.dumps(w | {"out": out})]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout)


def drawn_change(w, rng):
    counts = [n for n in (0, 1, 2, 3, 4, 6) if n != w["num_workers"]]
    if w["start"] == "spawn":
        counts = counts[:2]
    changes = [{"num_workers": count} for count in counts]
    changes += [{"prefetch_factor": 8}, {"persistent_workers": True}] * bool(w["num_workers"])
    return rng.choice([x for x in changes if any(w[key] != x[key] for key in x)])


def score(kind, cause, w, rng, out):
    own = run(w, out)
    profile = ws.Profile.load(out)
    predictions = [("advised", each) for each in profile.advice[:1]]
    if cause == "data" or w["num_workers"]:
        predictions.append(("drawn", profile.predict(drawn_change(w, rng))))
    row = {"kind": kind, "cause": cause, "named": profile.bottleneck, "changes": []}
    row |= {"attributed": profile.attributed, "advised": bool(profile.advice)}
    row["off"] = abs(profile.step_seconds / own - 1)
    where = "ws.train" if w["trainer"] else "script"
    mark = "" if profile.bottleneck == cause else f", NOT {cause}"
    print(f"{kind} ({where}): {1000 * profile.step_seconds:.1f} ms, {profile.bottleneck}{mark}")
    for source, each in predictions:
        real, said = run(w | each.change), each.predicted_step_seconds
        is_cpu_bound = bool(w["units"] or w["repeats"])
        row["changes"].append(
            (source, abs(said / real - 1), each.low <= real <= each.high, is_cpu_bound)
        )
        times = f"{1000 * said:.1f} ({1000 * each.low:.1f} to {1000 * each.high:.1f})"
        print(f"    {source} {each.change}: {times}, really {1000 * real:.1f} ms")
    sys.stdout.flush()
    return row


def summarize(rows):
    right = sum(row["named"] == row["cause"] for row in rows)
    healthy = [row for row in rows if row["cause"] == "compute"]
    print(f"\nRight cause named first: {right} of {len(rows)}, {right / len(rows):.1%}")
    print(f"Healthy runs with advice: {sum(row['advised'] for row in healthy)} of {len(healthy)}")
    print(f"Least share of wall time attributed: {min(row['attributed'] for row in rows):.1%}")
    median, most = np.percentile([row["off"] for row in rows], [50, 100])
    print(f"Step time against the script's own clock: median {median:.1%}, largest {most:.1%}")
    changes = [change for row in rows for change in row["changes"]]
    groups = {"All": changes} | {
        x.title(): [c for c in changes if c[0] == x] for x in ("advised", "drawn")
    }
    groups["CPU-bound"] = [change for change in changes if change[3]]
    for name, own in groups.items():
        if errors := [change[1] for change in own]:
            median, high = np.percentile(errors, [50, 90])
            inside = sum(change[2] for change in own) / len(own)
            print(
                f"{name}, {len(own)} changes: error median {median:.1%}, 90th percentile "
                f"{high:.1%}, largest {max(errors):.0%}; {inside:.0%} within the interval"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--each", type=int, default=3, help="workloads of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--keep", type=Path, help="a new folder to keep the profiles in")
    options, maker, rows = parser.parse_args(), Maker(), []
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(options.each):
            for kind in options.kinds:
                rng = random.Random(f"{options.seed} {kind} {number}")
                out = (options.keep or Path(scratch)) / f"{kind.replace(' ', '-')}-{number}"
                rows.append(score(kind, *maker.make(kind, rng), rng, str(out)))
    summarize(rows)


if __name__ == "__main__":
    main()
