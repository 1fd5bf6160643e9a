"""Time a training step beside a bare loop, Lightning and the Hugging Face Trainer.

    python benchmarks/train.py WORK [--steps 3000] [--repeats 7] [--no-peers] [--memory]

All train one MLP (64, 128, 10, with dropout) with AdamW on batches of 32, from a data set that they
know nothing about, on one thread. They take turns, and each figure is the median of its runs. A
run is timed from its 200th step to its last. WORK gets an environment of its own for the peers.
"""

import argparse
import json
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

PEERS = ["lightning==2.6.6", "transformers==5.27.1", "accelerate==1.16.0", "torch==2.13.0"]
BATCH, WARM_UP, LOG_EVERY = 32, 200, 10


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.labels = torch.randn(3200, 64), torch.randint(10, (3200,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def mlp():
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def loader():
    return torch.utils.data.DataLoader(Samples(), BATCH, shuffle=True)


def bare(steps, folder, tick):
    """No logging, no schedule, no checkpoints."""
    model, batches, step = mlp(), loader(), 0
    optimizer = adamw(model)
    while step < steps:
        for inputs, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            tick(step := step + 1)
            if step == steps:
                break


def weightsmith(steps, folder, tick, task=None):
    import weightsmith as ws

    class Own(ws.Task):
        def loss(self, output, batch):
            return cross_entropy(output, batch[1])

    class Clock(ws.Hook):
        def on_step_end(self, run):
            tick(run.step)

    ws.train(
        out=folder,
        model=mlp(),
        task=task or Own(Samples()),
        hooks=[Clock()],
        optimizer={"type": "adamw", "lr": 1e-3},
        loaders={"train": {"batch_size": BATCH, "num_workers": 0}},
        stop={"max_steps": steps},
        log={"every_steps": LOG_EVERY},
    )


def weightsmith_built_in(steps, folder, tick):
    weightsmith(steps, folder, tick, {"type": "classification", "data": Samples()})


def lightning(steps, folder, tick):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def training_step(self, batch):
            self.log("loss", loss := cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def on_train_batch_end(self, *_):
            tick(self.global_step)

        def configure_optimizers(self):
            return adamw(self.model)

    options = {"enable_checkpointing": False, "enable_progress_bar": False}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(
        max_steps=steps, logger=logger, log_every_n_steps=LOG_EVERY, **options
    )
    trainer.fit(Module(), loader())


def trainer(steps, folder, tick):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def forward(self, inputs, labels):
            return {"loss": cross_entropy(self.model(inputs), labels)}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tick(state.global_step)

    def collate(samples):
        return dict(
            zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True)
        )

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        logging_steps=LOG_EVERY,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        remove_unused_columns=False,
    )
    model = Model()
    parts = {"optimizers": (adamw(model), None), "callbacks": [Clock()]}
    transformers.Trainer(model, arguments, collate, Samples(), **parts).train()


CONTENDERS = {
    "bare loop": bare,
    "weightsmith, a task of one's own": weightsmith,
    "weightsmith, built-in classification": weightsmith_built_in,
    "Hugging Face Trainer": trainer,
    "Lightning": lightning,
}


def run_here(name, steps, result):
    """Record the time and the peak memory after the warm-up, after a tenth, and at the end."""
    torch.set_num_threads(1)
    marks = dict.fromkeys([WARM_UP, steps // 10, steps])

    def tick(step):
        if step in marks:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            marks[step] = (
                time.perf_counter(),
                peak * (1 if sys.platform == "darwin" else 1024) / 1e6,
            )

    with tempfile.TemporaryDirectory(dir=result.parent) as folder:
        CONTENDERS[name](steps, folder, tick)
    seconds = (marks[steps][0] - marks[WARM_UP][0]) / (steps - WARM_UP)
    result.write_text(json.dumps([seconds, marks[steps // 10][1], marks[steps][1]]))


def run_apart(python, name, steps, work):
    command = [python, __file__, work, "--steps", str(steps), "--only", name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    return json.loads((work / "result.json").read_text())


def peers_python(work):
    python = work / "trainers" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", work / "trainers"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="leave out Lightning and Trainer")
    parser.add_argument("--memory", action="store_true", help="also run 100,000 steps")
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    if options.only:
        run_here(options.only, options.steps, work / "result.json")
        return
    names = list(CONTENDERS)
    pythons = dict.fromkeys(names[:3], sys.executable)
    if not options.no_peers:
        pythons |= dict.fromkeys(names[3:], peers_python(work))
    times = {name: [] for name in pythons}
    for _ in range(options.repeats):
        for name, python in pythons.items():
            times[name].append(1000 * run_apart(python, name, options.steps, work)[0])
    print(f"{platform.machine()}, torch {torch.__version__}\n")
    print("| Trainer | A step | Fastest and slowest run | Times the bare loop |\n|---|--:|--:|--:|")
    for name, own in times.items():
        ratio = statistics.median(own) / statistics.median(times[names[0]])
        spread = f"{min(own):.3f} to {max(own):.3f} ms"
        print(f"| {name} | {statistics.median(own):.3f} ms | {spread} | {ratio:.2f} |")
    if options.memory:
        _, early, late = run_apart(sys.executable, names[2], 100_000, work)
        print(f"\nPeak memory: {early:.1f} MB after 10,000 steps, {late:.1f} MB after 100,000.")


if __name__ == "__main__":
    main()
