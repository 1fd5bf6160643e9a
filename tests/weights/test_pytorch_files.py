import argparse
import collections
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsmith.diagnostics.errors import InputError, WeightsmithWarning
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.io.formats import pickles, pytorch
from weightsmith.weights.io.formats.pytorch import read_pytorch
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.files import FileTensor

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(parse|quantiz|TypedStorage).*:UserWarning"
)

W = torch.arange(24.0).reshape(4, 6)


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class Tagged(torch.Tensor):
    pass


class Settings(dict):
    pass


def saved(value, zipped=True, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped, **options)
    return buffer.getvalue()


def rezipped(data, changes, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        for name in old.namelist():
            content = changes.get(name.partition("/")[2], old.read(name))
            if content is not None:
                new.writestr(name, content)
    return buffer.getvalue()


def stored(tensor):
    out = np.empty(tensor.size, tensor.dtype.storage)
    if tensor.size:
        tensor.open()(0, out)
    return out.tobytes()


def assert_same(tensors, expected):
    assert list(tensors) == list(expected)
    for name, tensor in tensors.items():
        dense = expected[name].detach().to_dense()
        assert (tensor.shape, f"torch.{tensor.dtype}") == (dense.shape, str(dense.dtype))
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        assert stored(tensor) == flat.view(torch.uint8).numpy().tobytes(), name


def view_of(offset, shape, strides):
    storage = W._typed_storage()
    return Calls(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("pytorch") / "model.pt"

    def read(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return read_pytorch(LocalFile(path))

    return read


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def load(request, read):
    return lambda value, **options: read(saved(value, request.param, **options))


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_type_scalars_and_empty_tensors(load, protocol):
    weights = {
        dtype.name: (W + 1).to(getattr(torch, dtype.name)) for dtype in DType if dtype.bits >= 8
    }
    weights |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "größe": W[2:]}
    tensors = load(weights, pickle_protocol=protocol)
    assert_same(tensors, weights)
    assert all(isinstance(tensor, FileTensor) for tensor in tensors.values())


def test_views(load):
    weights = {
        "transposed": W.T,
        "sliced": W[1:, 1::2],
        "expanded": W[1].expand(3, 6),
        "windows": W.unfold(1, 3, 1),
        "channels_last": W.reshape(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "bool": (W > 7).T,
        "fp8": W.to(torch.float8_e4m3fn)[1:].T,
    }
    assert_same(load(weights), weights)


def test_only_identical_views_are_tied(load):
    empty = torch.empty(0)
    tensors = load(
        {"a": W, "b": W.detach(), "copy": W.clone(), "flat": W.view(-1), "row0": W[0], "row1": W[1]}
        | {"t": W.T, "u": torch.nn.Parameter(W.T), "e": empty, "f": empty}
    )
    assert tensors["a"] is tensors["b"]
    assert tensors["t"] is tensors["u"]
    assert len(set(tensors.values())) == len(tensors) - 2


def test_parameters_and_tensors_with_attributes(load):
    weights = {
        "parameter": torch.nn.Parameter(W),
        "with_state": torch.nn.Parameter(W + 1),
        "attribute": W + 2,
        "subclass": W.as_subclass(Tagged),
    }
    weights["with_state"].note = weights["attribute"].note = argparse.Namespace(a=1)
    assert_same(load(weights), weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_sparse_tensors(load, dtype):
    dense = (W * (W % 5 == 1)).to(dtype)
    repeated = [[2, 0, 2], [1, 1, 1]], torch.tensor([1, 2, 4]).to(dtype), (3, 2)
    weights = {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "uncoalesced": torch.sparse_coo_tensor(*repeated),
        "zero": torch.zeros_like(dense).to_sparse(),
        "scalar": dense[0, 1].to_sparse(),
        "parameter": torch.nn.Parameter(dense.to_sparse(), requires_grad=False),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
    }
    tensors = load(weights | {"tied": weights["coo"].detach()})
    assert tensors.pop("tied") is tensors["coo"]
    assert_same(tensors, weights)


def test_sparse_indices_are_checked(load):
    coo = torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False)
    csr = torch.sparse_csr_tensor([0, 9, 1], [0], [1.0], (2, 2), check_invariants=False)
    for tensor in load({"coo": coo, "csr": csr}).values():
        with pytest.raises(InputError, match=r"in .*model\.pt has sparse indices out of range"):
            tensor.open()


def wrapping():
    tensor = W.as_subclass(Tagged)
    tensor.scale = torch.ones(2)
    return tensor


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.quantize_per_tensor(W, 0.1, 0, torch.qint8), "quantised"),
        (lambda: W.to(torch.complex128), "complex128"),
        (lambda: W.to("meta"), "meta device"),
        (lambda: W._neg_view(), "resolve_neg"),
        (lambda: W.to_sparse_bsr((2, 2)), "to_dense"),
        (lambda: torch.ones(2, 2, 2).to_sparse_csr(), "to_dense"),
        (lambda: Calls(torch._utils._rebuild_wrapper_subclass, Tagged), "wraps others"),
        (wrapping, "wraps others"),
        (lambda: np.ones(3), "numpy"),
        (lambda: torch.nn.Linear(2, 2), r"linear\.Linear.*state_dict"),
        (lambda: Calls(print, "ran"), r"builtins\.print"),
    ],
)
def test_no_weight_is_dropped_in_silence(load, capsys, make, reason):
    with pytest.raises(InputError, match=rf"odd'? in .*model\.pt .*{reason}"):
        load({"good": W, "odd": make()})
    assert not capsys.readouterr().out


def test_a_training_checkpoint_gives_its_weights_and_runs_nothing(load, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    checkpoint = {
        "optimizer_states": [{"state": {0: {"exp_avg": W.to(torch.complex128)}}}],
        "state_dict": model.state_dict(),
        "loss": torch.tensor(0.5),
        "rng_state": torch.get_rng_state(),
        "hyper_parameters": Settings(args=argparse.Namespace(lr=np.float64(1)), ids={1, (2, 3)}),
        "callbacks": {Settings: {"best": torch.ones(2)}, (1, 2): collections.deque([1])},
        "hook": Calls(open, str(tmp_path / "ran"), "w"),
    }
    for protocol in (2, 5):
        assert_same(load(checkpoint, pickle_protocol=protocol), model.state_dict())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ({"model": {"w": W}, "optimizer": {"state": {0: W}}, "epoch": 3}, ["w"]),
        ({"opt_model": {"w": W}, "optimizer_G_state_dict": {"w": W}}, ["opt_model.w"]),
        ({"model": "resnet", "model_state_dict": {"w": W}}, ["w"]),
        ({"model": {"state_dict": {"w": W}, "epoch": 1}}, ["w"]),
        (Settings(net=collections.defaultdict(list, w=W)), ["w"]),
        ({"state_dict": {"model": {"w": W}, "head": {"w": W}}}, ["model.w", "head.w"]),
        ({"state_dict": {"scaler": {"w": W}, "w": W}}, ["scaler.w", "w"]),
        ({"a": {"w": W}, "b": [W, {3: W}], "args": argparse.Namespace()}, ["a.w", "b.0", "b.1.3"]),
        ({"model": W, "opt": W, "step": np.int64(3), "id": b"x", "no": None}, ["model", "opt"]),
        ({"a._extra_state": io.BytesIO(), "b._extra_state": W}, ["b._extra_state"]),
    ],
)
def test_where_the_weights_are_found(load, value, names):
    assert list(load(value)) == names


def test_loose_tensors_that_are_passed_over_are_named(load):
    with pytest.warns(WeightsmithWarning, match="using 'state_dict', and not 'losses'"):
        assert list(load({"losses": [W, W], "state_dict": {"c": W}})) == ["c"]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"model": {"w": W}, "ema": {"w": W}}, "under 'model', and also under 'ema'"),
        ({"model": {"w": W}, "net": {"w": W}}, "each of 'model', 'net'"),
        ({"epoch": 3, "optimizer": {"state": W}}, "no weights.*'epoch', 'optimizer'"),
        ({"a.b": W, "a": {"b": W}}, "two tensors named 'a.b'"),
        (W, "one unnamed tensor"),
        ([W], "a list"),
        (torch.nn.Linear(2, 2), r"torch\.nn\.modules\.linear\.Linear.*state_dict"),
        ({"w": view_of(1, (24,), (1,))}, "past the end"),
        ({"w": view_of(0, (2, 2), (23, 1))}, "past the end"),
        ({"w": view_of(-1, (2,), (1,))}, "bad size"),
        ({"w": view_of(3, (2,), (-1,))}, "bad size"),
        ({"w": view_of(0, (2, 2), (1,))}, "lacks its strides"),
        ({"w": view_of(0, (1 << 30, 1 << 30), (0, 0))}, "elements"),
        ({"w": view_of(0, (1,) * 33, (0,) * 33)}, "axes"),
        ({"w" * 600: W}, "512 bytes"),
        ({"\ud800": W}, "surrogates"),
    ],
)
def test_refused_contents(load, value, reason):
    with pytest.raises(InputError, match=rf"model\.pt .*{reason}"):
        load(value)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda good: rezipped(good, {}, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda good: rezipped(good, {"byteorder": b"big"}), "little-endian"),
        (lambda good: rezipped(good, {"data/0": b"short"}), "past the end"),
        (lambda good: rezipped(good, {"data/0": None}), "lacks .* its data"),
        (lambda good: rezipped(good, {"data.pkl": None}), "not a PyTorch checkpoint"),
        (lambda good: good[:-30], "cut short"),
        (lambda good: saved({"w": W}, zipped=False)[:-1], "cut short"),
        (lambda good: pickle.dumps(Calls(print)), r"builtins\.print"),
        (lambda good: b"<html>Not found</html>", "not a PyTorch checkpoint"),
        (lambda good: b"", "cut short"),
    ],
)
def test_refused_files(read, make, reason):
    with pytest.raises(InputError, match=rf"model\.pt .*{reason}"):
        read(make(saved({"w": W})))


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot write such a file")
def test_torchscript_is_refused(read):
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Linear(6, 2), W), buffer)
    with pytest.raises(InputError, match="TorchScript"):
        read(buffer.getvalue())


def test_a_file_zipped_again_without_compression(read):
    assert_same(read(rezipped(saved({"w": W.T}), {"byteorder": None})), {"w": W.T})


def test_offsets_past_four_gigabytes(tmp_path):
    path = tmp_path / "large.pt"
    with torch.serialization.skip_data():  # leaves holes in the file where the values would be
        torch.save({"large": torch.empty((1 << 32) + 64, dtype=torch.uint8), "w": W}, path)
    offset = torch._C.PyTorchFileReader(str(path)).get_record_offset("data/1")
    tensors = read_pytorch(LocalFile(path))
    assert tensors["w"].offset == offset > 1 << 32
    assert tensors["large"].size == (1 << 32) + 64
    path.unlink()


DOUBLED = b")" + b"2\x86" * 200  # a tuple with 2**200 leaves
HOSTILE = {
    "memo index": b"Nr\xff\xff\xff\xff.",
    "unset memo": b"Nq\x05h\x01.",
    "length prefix": b"\x8e" + b"\xff" * 7 + b"\x7f.",
    "deep tuple as key": b"})" + b"\x85" * 15_000 + b"Ns.",
    "deep value": b"}Vw\n)" + b"\x85" * 15_000 + b"s.",
    "doubled key": b"}" + DOUBLED + b"Ns.",
    "doubled value": b"}Vw\n)" + b"2\x86" * 30 + b"s.",
    "doubled set": b"\x8f(" + DOUBLED + b"\x90.",
    "cycle": b"}q\0Vw\nh\0s.",
    "repeated copy": b"ccollections\nOrderedDict\nq\0("
    + b"NN\x86" * 999
    + b"l\x85q\1"
    + b"h\0h\1R" * 99,
    "build on a global": b"ctorch._utils\n_rebuild_tensor_v2\n}V__defaults__\n)sb.",
    "endless": b"N" * 30_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles(read, monkeypatch, name):
    monkeypatch.setattr(pickles, "MAX_STEPS", 20_000)
    with pytest.raises(InputError, match=r"model\.pt"):
        read(rezipped(saved({"w": W}), {"data.pkl": HOSTILE[name]}))


def test_limits_on_tensors_and_bytes(read, monkeypatch):
    monkeypatch.setattr(pytorch, "MAX_TENSORS", 2)
    with pytest.raises(InputError, match="over 2 tensors"):
        read(saved({"a": [W] * 3}))
    monkeypatch.setattr(pytorch, "MAX_ZIP_DIRECTORY", 100)
    with pytest.raises(InputError, match="besides tensors"):
        read(saved({"w": W}))


def test_nothing_is_imported(tmp_path):
    torch.save({"model": {"w": W}, "args": argparse.Namespace()}, tmp_path / "model.pt")
    script = (
        "import sys, pathlib\n"
        "from weightsmith.weights.tensor.files import LocalFile\n"
        "from weightsmith.weights.io.formats.pytorch import read_pytorch\n"
        "before = set(sys.modules)\n"
        "assert list(read_pytorch(LocalFile(pathlib.Path(sys.argv[1])))) == ['w']\n"
        "assert not {'torch', 'argparse'} & (set(sys.modules) - before) and 'torch' not in before"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


SAMPLE = {"model": {"w": W, "t": torch.nn.Parameter(W.T), "s": torch.eye(3).to_sparse()}, "n": 1}


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    zipped=st.booleans(),
    edits=st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 255)), min_size=1, max_size=3),
)
@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithWarning")
def test_corrupted_bytes_load_or_raise_an_input_error(read, zipped, edits):
    data = bytearray(saved(SAMPLE, zipped))
    for position, byte in edits:
        data[position % len(data)] = byte
    try:
        for tensor in read(data).values():
            if tensor.size < 1 << 20:
                stored(tensor)
    except InputError:
        pass
