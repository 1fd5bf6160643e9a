"""Streaming a checkpoint to disk: headers first, then each block straight to its final offset."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from weightsmith.config.sizes import parse_size
from weightsmith.errors import InputError
from weightsmith.profiling.merges import SAVING, merge_span
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.files import Extent, File, Handle, LocalFile
from weightsmith.weights.formats.side_files import refuse_lfs_pointer
from weightsmith.weights.output import system
from weightsmith.weights.output.destination import check_destination, staged_folder
from weightsmith.weights.output.layout import Layout, Place, foreign_entries
from weightsmith.weights.output.tensors import each_named
from weightsmith.weights.sweeps import write_tensor
from weightsmith.weights.tensor import ancestry

_COPY_BYTES = 1 << 20


def write_checkpoint(
    checkpoint: Checkpoint,
    out: Path,
    overwrite: bool,
    shard_size: int | str,
    sync: bool,
    progress: Callable[[int, int], None] | None,
) -> None:
    if out.suffix == ".safetensors" and not out.is_dir():
        raise InputError(
            f"A model is saved as a folder, not a file. Name one: {out.with_suffix('')}"
        )
    layout = Layout(checkpoint, parse_size(shard_size))
    with (
        merge_span(SAVING),
        staged_folder(
            out,
            size=layout.size,
            inputs=_input_paths(checkpoint),
            overwrite=overwrite,
            sync=sync,
            foreign_entries=foreign_entries,
        ) as folder,
        _flushing(sync) as written_to,
    ):
        with merge_span("downloading"):
            for file in input_files(checkpoint):
                file.path()  # downloads have their own progress bars
        for name, source in layout.files.items():
            _copy(source, folder / name)
        for name, size in layout.weight_file_sizes().items():
            system.preallocate(folder / name, size)
        done, lock = 0, threading.Lock()

        def write(name: str, place: Place) -> None:
            path = folder / place.file

            def wrote(count: int) -> None:
                nonlocal done
                written_to(path)
                with lock:
                    done += count
                    if progress:
                        progress(done, layout.tensor_bytes)

            # Closed with its last user: after a failure, other threads may still be writing.
            handle = Handle(os.open(path, os.O_WRONLY), str(path))
            write_tensor(
                place.tensor, Extent(handle, place.offset, place.tensor.dtype.itemsize), wrote
            )
            handle.close()  # a network disk may report a failed write only now

        if progress:
            progress(0, layout.tensor_bytes)
        each_named(write, layout.places)


def check_output(checkpoint: Checkpoint, out: Path, overwrite: bool) -> None:
    """Raise what saving would raise about the destination, and touch nothing."""
    inputs = _input_paths(checkpoint)
    check_destination(out, inputs=inputs, overwrite=overwrite, foreign_entries=foreign_entries)


def input_files(checkpoint: Checkpoint) -> list[File]:
    files = [getattr(tensor, "file", None) for tensor in ancestry(checkpoint.values())]
    files += checkpoint.files.values()
    return [file for file in dict.fromkeys(files) if isinstance(file, File)]


def _input_paths(checkpoint: Checkpoint) -> list[Path]:
    local = [file.path() for file in input_files(checkpoint) if isinstance(file, LocalFile)]
    return [*checkpoint.inputs, *local]


def _copy(source: File | bytes, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as target:
        if isinstance(source, bytes):
            target.write(source)
            return
        refuse_lfs_pointer(source)
        for offset in range(0, source.size, _COPY_BYTES):
            target.write(source.read(offset, _COPY_BYTES))


@contextmanager
def _flushing(enabled: bool) -> Iterator[Callable[[Path], None]]:
    """Push files to the disk while they are being written, so that the last sync is short."""
    dirty: set[Path] = set()
    stopped = threading.Event()
    failures: list[OSError] = []

    def flush() -> None:
        try:
            while not stopped.wait(0.02):
                for path in list(dirty):
                    dirty.discard(path)
                    with path.open("rb") as file:
                        getattr(os, "fdatasync", os.fsync)(file.fileno())
        except OSError as error:  # the system reports a lost write only once
            failures.append(error)

    flusher = threading.Thread(target=flush, daemon=True)
    try:
        if enabled:
            flusher.start()
        yield dirty.add
    finally:
        stopped.set()
        if flusher.is_alive():
            flusher.join()
    if failures:
        raise failures[0]
