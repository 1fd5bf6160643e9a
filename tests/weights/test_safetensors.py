import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save

import weightsmith as ws
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.io.formats.safetensors import read_safetensors
from weightsmith.weights.io.locations import Location
from weightsmith.weights.io.stored import open_stored
from weightsmith.weights.tensor.dtypes import DType

DTYPES = [getattr(torch, dtype.name) for dtype in DType if dtype.bits >= 8]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("safetensors") / "file.safetensors"


def filled(dtype, shape):
    count = torch.Size(shape).numel()
    codes = torch.arange((count + 1) * dtype.itemsize) % (2 if dtype is torch.bool else 61)
    return codes.to(torch.uint8).view(dtype)[:count].reshape(shape).clone()


def described(state):
    return {
        name: (x.dtype, x.shape, x.reshape(-1).view(torch.uint8).tolist() if x.numel() else [])
        for name, x in state.items()
    }


def as_stored(path):
    """`ws.load` would refuse FP8 codes that have no scale."""
    return open_stored(Location(str(path)), None)


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, end=4, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


tensors = st.builds(filled, st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3))


@given(st.dictionaries(st.text(max_size=6), tensors, min_size=1, max_size=4))
def test_reads_and_writes_as_the_library_does(path, state):
    path.write_bytes(save(state))
    checkpoint = as_stored(path)
    assert described(checkpoint.state_dict()) == described(state)
    out = checkpoint.save(path.parent / "out", overwrite=True, fsync=False)
    assert described(load_file(out / "model.safetensors")) == described(state)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_is_saved_bit_for_bit(dtype, tmp_path):
    state = {str(shape): filled(dtype, shape) for shape in [(), (0,), (2, 0), (3, 5)]}
    out = ws.load(state).save(tmp_path / "out", fsync=False)
    assert described(load_file(out / "model.safetensors")) == described(state)
    assert described(as_stored(out).state_dict()) == described(state)


@given(st.integers(0, 140), st.sampled_from(b'0123489"{}[],-. \xff'), st.sampled_from([0, 0, 1]))
def test_accepts_a_changed_file_only_as_the_library_does(path, position, byte, cut):
    data = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.int8)}))
    data[position % len(data)] = byte
    path.write_bytes(data[: len(data) - cut])
    try:
        expected = {name: x["shape"] for name, x in deserialize(path.read_bytes())}
    except SafetensorError:
        with pytest.raises(ws.InputError, match=path.name):
            read_safetensors(LocalFile(path))
    else:
        found, _ = read_safetensors(LocalFile(path))
        assert {name: list(x.shape) for name, x in found.items()} == expected


DAMAGED = {
    "it has 0 bytes": b"",
    "claims a header of 1,099,511,627,776": (1 << 40).to_bytes(8, "little") + b"{}",
    "not a JSON object": framed([1, 2]),
    "recursion": framed(b'{"a":' + b"[" * 100_000),
    "lists a name twice": framed(b'{"a":1,"a":2}'),
    "lacks a proper dtype": framed({"a": entry(shape=[-1])}),
    "8 bytes, not 4": framed({"a": entry(shape=[2])}, bytes(4)),
    "impossibly large": framed({"a": entry(0, 0, [0, 1 << 62])}),
    "puts b at offset 0": framed({"a": entry(), "b": entry()}, bytes(4)),
    "puts a at offset 4": framed({"a": entry(4, 8)}, bytes(8)),
    "truncated: its header": framed({"a": entry()}, bytes(3)),
    "trailing bytes": framed({"a": entry()}, bytes(5)),
    "surrogates": framed({"__metadata__": {"\ud800": "a"}, "a": entry()}, bytes(4)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_files(path, message):
    path.write_bytes(DAMAGED[message])
    with pytest.raises(ws.InputError, match=f"file.safetensors is damaged.*{message}"):
        ws.load(path)


def test_an_unknown_type_is_not_called_damage(path):
    path.write_bytes(framed({"a": entry(0, 8, dtype="C99")}, bytes(8)))
    with pytest.raises(ws.InputError, match=r"safetensors: a has the type 'C99'"):
        ws.load(path)
