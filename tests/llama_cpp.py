"""llama.cpp, the oracle for GGUF files. `tiny_tokenizers.py` has tokenizers that it can run."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


def programs():
    """The folder of llama.cpp's programs. Without one the test is skipped, or in CI it fails."""
    folders = f"{HERE.parent / '.llama-cpp/bin'}{os.pathsep}{os.environ['PATH']}"
    if found := shutil.which("llama-quantize", path=folders):
        return Path(found).resolve().parent
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(
        "llama.cpp is neither in .llama-cpp nor on PATH. CONTRIBUTING.md says how to get it."
    )


def run(tool, *arguments):
    """What a program such as `llama-completion` prints. It must succeed."""
    return _output([programs() / tool, *arguments]).decode(errors="replace")


def token_ids(gguf, texts, add_special=True):
    """The ids of each text. `add_special` is transformers' `add_special_tokens`."""
    given = b"".join(text.encode() + b"\0" for text in texts)
    lines = _output([_probe(), "tokens", gguf, int(add_special)], given).splitlines()
    return [[int(number) for number in line.split()] for line in lines]


def stop_ids(gguf):
    """The set of ids at which generation ends."""
    return {int(number) for number in _output([_probe(), "stops", gguf]).split()}


def logits(gguf, ids, lora=None):
    """An array with a row for each position. Attention runs in float32."""
    command = [_probe(), "logits", gguf]
    if lora:
        command.append(lora)
    ids = np.asarray(ids, np.int32).ravel()
    return np.frombuffer(_output(command, ids.tobytes()), np.float32).reshape(len(ids), -1).copy()


def quantize(source, out, type, imatrix=None):
    options = ["--imatrix", imatrix] if imatrix else []
    run("llama-quantize", *options, source, out, type, 1)
    return out


def _output(command, given=b""):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


@functools.cache
def _scratch():
    """A folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory()


@functools.cache
def _probe():
    prefix, program = programs().parent, Path(_scratch().name) / "probe"
    library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
    _output(["cc", HERE / "llama_probe.c", "-o", program, *library])
    return program
