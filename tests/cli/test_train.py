import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

import runs
import tiny

CONFIG = """
model: {type: mlp, sizes: [4, 8, 3], dropout: 0.1}
task: {type: classification, data: points, transforms: [gaussian_noise], valid_fraction: 0.2}
loaders: {train: {batch_size: 4, num_workers: 2}}
hooks: [pause]
stop: {max_steps: 60}
checkpoint: {every_steps: 7}
parallel: {type: fsdp}
"""
PLUGIN = """
import multiprocessing, os, pathlib, time, torch
import weightsmith as ws

multiprocessing.set_start_method(os.environ.get("START", "fork"), force=True)

@ws.register("datasets")
def points():
    return [(torch.randn(4), n % 3) for n in range(50)]

@ws.register("hooks")
class Pause(ws.Hook):
    def on_step_end(self, run):
        if run.step == int(os.environ.get("PAUSE", 0)):
            pathlib.Path("paused").touch()
            while os.path.exists("paused"):
                time.sleep(0.01)
"""
ARGUMENTS = ["train", "c.yml", "--out", "run", "--plugin", "mine.py"]


def prepared(folder):
    (folder / "c.yml").write_text(CONFIG)
    (folder / "mine.py").write_text(PLUGIN)
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = prepared(tmp_path_factory.mktemp("unbroken"))
    done = tiny.command(*ARGUMENTS, "stop.max_steps=5", "stop.max_steps=60", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "Stopped at step 60" in done.stdout
    assert "Where the time went" in done.stdout
    return runs.weights(folder / "run"), runs.lines(folder / "run")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_every_process_loses_nothing(number, unbroken, tmp_path):
    process = subprocess.Popen(
        [sys.executable, "-m", "weightsmith", *ARGUMENTS],
        cwd=prepared(tmp_path),
        env={**os.environ, "PAUSE": "33"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        while not (tmp_path / "paused").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        assert runs.lines(tmp_path / "run", "train")[-1]["step"] == 30
        if number is signal.SIGKILL:
            second = tiny.command(*ARGUMENTS, cwd=tmp_path)
            assert (second.returncode, "Another run" in second.stderr) == (2, True)
        os.killpg(process.pid, number)
        (tmp_path / "paused").unlink()
        errors = process.communicate(timeout=60)[1]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if number is not signal.SIGKILL:
        assert (process.returncode, "Traceback" in errors) == (128 + number, False), errors
        assert "step-00000033" in runs.checkpoints(tmp_path / "run")
    start = {"START": "spawn" if number is signal.SIGTERM else "fork"}
    done = tiny.command(*ARGUMENTS, "loaders.train.num_workers=1", cwd=tmp_path, env=start)
    assert "note: The config has changed. loaders.train.num_workers: 2 -> 1" in done.stderr
    assert (runs.weights(tmp_path / "run"), runs.lines(tmp_path / "run")) == unbroken


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "weightsmith", *ARGUMENTS]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        command, cwd=prepared(tmp_path), env=environment, stderr=theirs, stdout=theirs
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert "━" in screen.decode()
    assert "step 1/60, 98% left, ends " in screen.decode()


def test_a_fault_in_the_config_gives_status_2_and_no_folder(tmp_path):
    done = tiny.command(*ARGUMENTS[:4], cwd=prepared(tmp_path))
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "error: c.yml, line 3: There is no data set 'points'" in done.stderr
    assert not (tmp_path / "run").exists()


def test_list_shows_entries_with_their_keys():
    text = tiny.command("list").stdout
    for part in (
        "schedulers:",
        "  one_cycle",
        "warmup_epochs: float = 0",
        "from torch: see",
        "  dare_ties",
    ):
        assert part in text
    assert "weight_decay: float = 0.01" in tiny.command("list", "optimizer", "adamw").stdout


RANKS_PLUGIN = """
import os, signal, torch
import weightsmith as ws

@ws.register("datasets")
def points():
    return [(torch.randn(4), n % 3) for n in range(50)]

@ws.register("hooks")
class Pause(ws.Hook):
    def on_step_end(self, run):
        event, _, step = os.environ.get("EVENT", "@0").partition("@")
        if (run.rank, run.step) == (1, int(step)):
            os.kill(os.getpid(), getattr(signal, event))
"""


def on_two_ranks(folder, event, *arguments):
    (prepared(folder) / "mine.py").write_text(RANKS_PLUGIN)
    plain = "model.dropout=0", "loaders.train.num_workers=0", "stop.max_steps=12"
    command = *ARGUMENTS, *plain, *(arguments or ["--nproc", "2"])
    return tiny.command(*command, cwd=folder, env={"EVENT": event}, timeout=200)


def test_a_signal_to_one_rank_stops_all_and_a_killed_rank_ends_the_job(tmp_path):
    done = on_two_ranks(tmp_path, "SIGTERM@3")
    assert (done.returncode, done.stderr.count("Stopped by SIGTERM")) == (143, 1), done.stderr
    assert runs.checkpoints(tmp_path / "run") == ["step-00000003"]
    done = on_two_ranks(tmp_path, "SIGKILL@9")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "error: Rank 1 was ended by SIGKILL" in done.stderr
    assert runs.checkpoints(tmp_path / "run")[-1] == "step-00000007"
    done = on_two_ranks(tmp_path, "@0")
    assert (done.returncode, done.stdout.count("Stopped at step 12")) == (0, 1), done.stderr
    assert on_two_ranks(tmp_path, "@0", "--out", "alone").returncode == 0
    weights = (tiny.tensors_in(tmp_path / out / "model") for out in ("run", "alone"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_a_crashed_rank_ends_the_job_and_its_error_alone_is_shown(tmp_path):
    done = on_two_ranks(tmp_path, "mistake@2")
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1), done.stderr
    assert "has no attribute 'mistake'" in done.stderr
