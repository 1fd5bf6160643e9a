"""An output that is one file appears whole or not at all, and replaces nothing of the user's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tiny
import weightsmith as ws
from weightsmith.runtime.fs.single_file import staged_file
from weightsmith.weights.io.formats.seals import is_unedited, sealed

WEIGHTS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(3)}


def test_safetensors_reads_it(tmp_path):
    out = (ws.load(WEIGHTS) * 2).save(tmp_path / "new/x.safetensors")
    assert os.listdir(out.parent) == [out.name]
    np.testing.assert_equal(load_file(out), {"a": 2 * WEIGHTS["a"], "b": WEIGHTS["b"]})


def test_it_says_what_one_file_leaves_out(tmp_path):
    model = ws.load(tiny.saved(tiny.llama(), tmp_path / "model"))
    with pytest.warns(ws.WeightsmithNote, match="only the weights.*config.json"):
        model.save(tmp_path / "x.safetensors")


def test_only_overwrite_replaces_it_and_never_an_input_or_another_kind_of_file(tmp_path):
    out, notes = tmp_path / "x.safetensors", tmp_path / "notes.safetensors"
    save_file(WEIGHTS, out)
    notes.write_text("Not a model at all.")
    (tmp_path / "link.safetensors").symlink_to(out)
    before = out.read_bytes()
    with pytest.raises(ws.InputError, match="already exists"):
        ws.load(WEIGHTS).save(out)
    for source in out, tmp_path / "link.safetensors":
        with pytest.raises(ws.InputError, match="inputs are never replaced"):
            (ws.load(source) * 2).save(out, overwrite=True)
    with pytest.raises(ws.InputError, match="in the way"):
        ws.load(WEIGHTS).save(notes, overwrite=True)
    (ws.load(WEIGHTS) * 3).save(tmp_path / "link.safetensors", overwrite=True)
    assert (out.read_bytes(), notes.read_text()) == (before, "Not a model at all.")
    (ws.load(WEIGHTS) * 2).save(out, overwrite=True)
    assert load_file(out)["a"][1, 2] == 10


def test_a_failure_leaves_the_old_file(tmp_path):
    out = ws.load(WEIGHTS).save(tmp_path / "x.safetensors")
    with pytest.raises(ws.NonFiniteError):
        ws.load({"a": np.full(3, np.nan, np.float32)}).save(out, overwrite=True)
    assert os.listdir(tmp_path) == [out.name]
    np.testing.assert_equal(load_file(out), WEIGHTS)


def test_the_next_run_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, sys, numpy, weightsmith as ws;"
        "die = lambda *_: os.kill(os.getpid(), 9);"
        "ws.load({'a': numpy.ones(9)}).save(sys.argv[1], progress=die)"
    )
    out = tmp_path / "x.safetensors"
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -signal.SIGKILL
    assert not out.exists()
    ws.load(WEIGHTS).save(out)
    assert os.listdir(tmp_path) == [out.name]


def test_only_gguf_is_quantised(tmp_path):
    for name in "folder", "x.safetensors":
        with pytest.raises(ws.InputError, match="Only a GGUF file"):
            ws.load(WEIGHTS).save(tmp_path / name, quantize="Q8_0")


def write_with_companion(out, text):
    files = {out.name: lambda _: True, "side": is_unedited}
    with staged_file(out, size=0, inputs=[], overwrite=True, sync=False, files=files) as folder:
        (folder / out.name).write_bytes(text)
        (folder / "side").write_bytes(sealed(text))


def test_a_companion_goes_with_its_file_unless_it_was_edited(tmp_path, monkeypatch):
    out, side = tmp_path / "x", tmp_path / "side"
    write_with_companion(out, b"old")

    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(ws.OutputError):  # noqa: PT012
        patch.setattr(Path, "replace", refuse)
        write_with_companion(out, b"new")
    assert (out.read_bytes(), side.read_bytes()) == (b"old", sealed(b"old"))
    write_with_companion(out, b"new")
    assert (out.read_bytes(), side.read_bytes()) == (b"new", sealed(b"new"))
    side.write_bytes(b"SYSTEM Be brief.\n" + sealed(b"new"))
    with pytest.raises(ws.InputError, match="side is in the way"):
        write_with_companion(out, b"newer")
    assert out.read_bytes() == b"new"
