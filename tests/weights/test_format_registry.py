"""A new format needs only an entry in the registry, even one file of quantised blocks."""

import json

import numpy as np
import pytest

import weightsmith as ws
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.io import registry
from weightsmith.weights.io.formats.format import Layout, OneFileFormat, Place
from weightsmith.weights.tensor.arrays import ArrayTensor

BLOCK = np.dtype([("scale", "<f4"), ("codes", "i1", 32)])
HEADER_BYTES = 256


class BlockPlace(Place):
    @property
    def nbytes(self):
        return self.tensor.size // 32 * BLOCK.itemsize

    def write(self, handle, wrote):
        values = self.tensor.numpy().reshape(-1, 32)
        blocks = np.empty(len(values), BLOCK)
        blocks["scale"] = abs(values).max(1) / 127
        blocks["codes"] = np.round(values / blocks["scale"][:, None])
        handle.write(self.offset, blocks.view(np.uint8))
        wrote(blocks.nbytes)


class BlockFormat(OneFileFormat):
    suffixes = (".blocks",)

    def detect(self, head):
        return head.startswith(b"BLOCKS")

    def read(self, file):
        tensors = {}
        for name, (shape, offset, size) in json.loads(file.read(6, HEADER_BYTES - 6)).items():
            blocks = np.frombuffer(file.read(offset, size), BLOCK)
            tensors[name] = ArrayTensor((blocks["scale"][:, None] * blocks["codes"]).reshape(shape))
        return Checkpoint(tensors)

    def layout(self, checkpoint, out, options):
        places, offset = {}, HEADER_BYTES
        for name, tensor in checkpoint.items():
            places[name] = BlockPlace(tensor, out.name, offset)
            offset += places[name].nbytes
        entries = {name: (x.tensor.shape, x.offset, x.nbytes) for name, x in places.items()}
        header = (b"BLOCKS" + json.dumps(entries).encode()).ljust(HEADER_BYTES)
        return Layout({out.name: header}, places)


@pytest.fixture
def weights(monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [BlockFormat(), *registry.FORMATS])
    random = np.random.default_rng(0)
    return {
        "a": random.uniform(-1, 1, (4, 64)).astype(np.float32),
        "b": random.uniform(-1, 1, (300, 32)).astype(np.float32),
    }


def test_it_is_written_as_one_file_and_read_back(weights, tmp_path):
    steps = []
    out = (ws.load(weights) * 2).save(tmp_path / "x.blocks", progress=lambda *x: steps.append(x))
    assert list(tmp_path.iterdir()) == [out]
    size = (8 + 300) * 36
    assert (out.stat().st_size, steps[-1]) == (HEADER_BYTES + size, (size, size))
    for source in out, tmp_path:
        for name, values in weights.items():
            np.testing.assert_allclose(ws.load(source)[name].numpy(), 2 * values, atol=1 / 127)


def test_other_names_are_still_folders_and_content_decides_a_format(weights, tmp_path):
    out = ws.load(weights).save(tmp_path / "folder")
    misnamed = (out / "model.safetensors").rename(tmp_path / "x.blocks")
    np.testing.assert_array_equal(ws.load(misnamed)["b"].numpy(), weights["b"])
