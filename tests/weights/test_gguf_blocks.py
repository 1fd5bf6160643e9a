"""The encoders and decoders, against llama.cpp's quantisers and its Python package's decoders."""

import ctypes
import os
import pickle
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import llama_cpp
from devices import DEVICES, torch_backend
from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.files import LocalFile
from weightsmith.weights.engine.engine import configured, limits
from weightsmith.weights.engine.steps import constant, rounded
from weightsmith.weights.gguf.blocks import BlockType
from weightsmith.weights.gguf.decoding import stored_tensor
from weightsmith.weights.gguf.encoding import GRIDS, EncodedPlace
from weightsmith.weights.io.output.shards import write_here
from weightsmith.weights.kernels.backend import named_backend
from weightsmith.weights.kernels.native import native_backends
from weightsmith.weights.tensor.arrays import ArrayTensor
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.structure import Concatenated, GatheredRows, View

BACKENDS = [named_backend("numpy"), *native_backends(), *map(torch_backend, DEVICES)]
every_encoder = pytest.mark.parametrize("kind", GRIDS, ids=str)


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")

    def encoded(tensor, kind, importance=None):
        if isinstance(tensor, np.ndarray):
            tensor = ArrayTensor(tensor.astype(np.float32))
        if importance is not None:
            importance = ArrayTensor(importance.astype(np.float32))
        place, counts = EncodedPlace(tensor, "out", 3, kind, importance), []
        (folder / "out").write_bytes(b"abc")
        write_here(folder, {"the.weight": place}, False, counts.append)
        assert sum(counts) == place.nbytes == os.path.getsize(folder / "out") - 3
        return np.fromfile(folder / "out", np.uint8, offset=3)

    return encoded


def decoded(data, kind):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind.name]).ravel()


def by_llama_cpp(values, kind, importance):
    """The function that `llama-quantize` calls for each tensor."""
    path = next((llama_cpp.programs().parent / "lib").glob("libggml-base.*"))
    quantize = ctypes.CDLL(str(path)).ggml_quantize_chunk
    quantize.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    data = np.empty(kind.nbytes(values.size), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    quantize(kind.code, values.ctypes.data, data.ctypes.data, 0, *values.shape, weights)
    return data


def samples(shape=(48, 1024)):
    rng = np.random.default_rng(0)
    normal = rng.normal(0, 0.02, shape)
    kinds = {
        "normal": normal,
        "heavy tails": 0.02 * rng.standard_t(3, shape),
        "uniform": rng.uniform(-0.05, 0.05, shape),
        "uneven columns": normal * rng.lognormal(0, 1, shape[1]),
        "uneven sub-blocks": normal * rng.lognormal(0, 1, shape[1] // 32).repeat(32),
        "sparse": normal * (rng.random(shape) < 0.2),
        "positive": np.abs(normal) + 0.03,
        "negative": -np.abs(normal) - 0.03,
        "small": normal / 100,
        "large": normal * 1e4,
    }
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def importance_of(width, spread=1.5):
    return np.random.default_rng(1).lognormal(0, spread, width).astype(np.float32)


def test_the_types_have_the_numbers_and_sizes_of_ggml():
    for theirs in gguf.GGMLQuantizationType:
        if theirs.name in BlockType.__members__:
            ours = BlockType.of_code(theirs.value)
            assert (ours.name, ours.block, ours.block_bytes) == (
                theirs.name,
                *gguf.GGML_QUANT_SIZES[theirs],
            )
        else:
            with pytest.raises(InputError, match=f"type ({theirs.name}|number {theirs.value}) "):
                BlockType.of_code(theirs.value)
    with pytest.raises(InputError, match="IQ2_XXS cannot be read"):
        BlockType.of_code(16)


@every_encoder
@pytest.mark.parametrize("spread", [None, 0.3, 1.5, 4])
def test_the_error_is_below_that_of_llama_cpp(kind, spread, encode):
    importance = spread and importance_of(1024, spread)

    def error(data, values):
        squares = (decoded(data, kind).reshape(values.shape) - values.astype(float)) ** 2
        return squares.sum() if importance is None else (squares @ importance).sum()

    ratios = {
        name: error(encode(x, kind, importance), x) / error(by_llama_cpp(x, kind, importance), x)
        for name, x in samples().items()
    }
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1} == {}


@every_encoder
@pytest.mark.parametrize("spread", [None, 1.5, 12])
def test_every_back_end_gives_the_same_bytes(kind, spread, encode):
    rows = [x[0] for x in samples((1, 256)).values()]
    rows += [np.full(256, value) for value in (0, -0.0, 1, -1, 1e-42, 1e-30, 3e-8, 65504)]
    rows += [np.eye(256)[7], np.arange(256) % 3 - 1, rows[0] * 1e-28, rows[0] * 1e-5]
    rows += [np.sign(rows[0]) * GRIDS[kind].reach * 0.999]
    importance, results = spread and importance_of(256, spread), []
    for backend in BACKENDS:
        with configured(backend=backend):
            results.append(encode(np.array(rows), kind, importance))
    assert np.isfinite(decoded(results[0], kind)).all()
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


@every_encoder
def test_constant_rows_and_lone_values_survive(kind, encode):
    rows = [np.full(256, value) for value in (0, 1, -1, 0.37, -250, GRIDS[kind].reach * 0.999)]
    rows = np.array([*rows, -rows[-1], np.eye(256)[7], -np.eye(256)[200]], np.float32)
    for importance in None, np.zeros(256), np.eye(256)[3], np.full(256, 3e38):
        got = decoded(encode(rows, kind, importance), kind)
        np.testing.assert_allclose(got, rows.ravel(), rtol=2e-3, atol=1e-3)


def test_threads_and_memory_change_no_byte(encode):
    values = np.random.default_rng(0).normal(size=(3, 301, 768))
    importance = importance_of((3, 768))
    with limits(threads=1):
        experts = [encode(values[i], BlockType.Q4_K, importance[i]) for i in range(3)]
    with limits(threads=3, max_memory="88MB"):
        stacked = encode(values, BlockType.Q4_K, importance)
    np.testing.assert_array_equal(stacked, np.concatenate(experts))


@pytest.mark.parametrize("kind", [BlockType.Q5_K, BlockType.F32, BlockType.F16], ids=str)
def test_a_merge_is_encoded_as_its_saved_weights_would_be(kind, encode):
    a, b = (rounded(ArrayTensor(x), DType.bfloat16) for x in list(samples().values())[:2])
    merged = a * 0.3 + b * 0.7
    np.testing.assert_array_equal(encode(merged, kind), encode(merged.numpy(), kind))
    shuffled = GatheredRows(merged, np.arange(48)[::-1], (1024,))
    stack = View(Concatenated([merged, shuffled]), (2, 48, 1024))
    expected = np.stack([merged.numpy(), merged.numpy()[::-1]])
    np.testing.assert_array_equal(encode(stack, kind), encode(expected, kind))


@pytest.mark.parametrize("kind", [BlockType.F32, BlockType.F16, BlockType.BF16], ids=str)
def test_floats_are_rounded_as_in_torch(kind, encode):
    values = samples()["heavy tails"]
    expected = torch.from_numpy(values).to(getattr(torch, kind.dtype.name)).float().numpy()
    np.testing.assert_array_equal(decoded(encode(values, kind), kind), expected.ravel())


@pytest.mark.parametrize("check_finite", [True, False])
@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        (np.nan, BlockType.Q4_K, "a NaN"),
        (-np.inf, BlockType.Q8_0, "an infinity"),
        (-5e6, BlockType.Q4_K, "16-bit scales of Q4_K"),
        (5e5, BlockType.Q4_0, "16-bit scales of Q4_0"),
        (3e38, BlockType.Q6_K, "16-bit scales of Q6_K"),
    ],
)
def test_what_a_type_cannot_hold_is_refused_by_name(value, kind, words, check_finite, encode):
    values = np.ones((4, 256))
    values[2, 77] = value
    with configured(check_finite=check_finite), pytest.raises(InputError) as caught:
        encode(values, kind)
    assert "the.weight" in str(caught.value)
    assert words in str(caught.value)


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    shape, kind = (4096, 4096), BlockType.Q8_0
    tensor = constant(0.5, View(ArrayTensor(np.zeros(1, np.float32)), shape))
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    importance = ArrayTensor(importance_of(4096))
    tracemalloc.start()
    try:
        with limits(threads=1, max_memory="72MB"):
            write_here(tmp_path, {"x": EncodedPlace(tensor, "a", 0, kind)}, False, int)
            stored = stored_tensor("x", shape, kind, LocalFile(tmp_path / "a"), 0)
            write_here(tmp_path, {"x": EncodedPlace(stored, "b", 0, kind, importance)}, False, int)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8e6
    last_block = np.fromfile(tmp_path / "b", np.uint8)[-kind.block_bytes :]
    np.testing.assert_allclose(decoded(last_block, kind), 0.5, rtol=1e-3)


@pytest.mark.parametrize("kind", [x for x in BlockType if x.dtype is None], ids=str)
def test_any_bytes_decode_as_in_llama_cpp(kind, tmp_path):
    shape = (300, 512)  # more than one piece
    data = np.random.default_rng(0).integers(0, 256, kind.nbytes(300 * 512), np.uint8)
    (tmp_path / "x").write_bytes(b"12345" + data.tobytes())
    tensor = stored_tensor("x", shape, kind, LocalFile(tmp_path / "x"), 5)
    expected = decoded(data, kind)
    with configured(check_finite=False):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor)).numpy().ravel(), expected)
    with pytest.raises(InputError, match=r"x in .* holds (a NaN|an infinity)"):
        tensor.numpy()

    @given(st.integers(0, tensor.size - 700), st.integers(0, 700))
    def any_span_reads_alike(start, count):
        out = np.empty(count, np.float32)
        tensor.open()(start, out)
        np.testing.assert_array_equal(out, expected[start : start + count])

    any_span_reads_alike()


def test_a_tensor_that_its_file_cannot_hold_is_refused(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(bytes(287))
    file = LocalFile(tmp_path / "cut.gguf")
    for shape in (2, 256), (1 << 40, 256):
        with pytest.raises(InputError, match=r"cut\.gguf is cut short or damaged: w ends"):
            stored_tensor("w", shape, BlockType.Q4_K, file, 0)
    with pytest.raises(InputError, match=r"cut\.gguf is damaged: w has rows of 128"):
        stored_tensor("w", (2, 128), BlockType.Q4_K, file, 0)
