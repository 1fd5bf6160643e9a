"""Finds the weights in a file written by `torch.save`, without torch and without running code."""

from __future__ import annotations

import math
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from weightsmith.diagnostics.errors import InputError, listing, warn
from weightsmith.runtime.fs.files import File
from weightsmith.weights.io.formats.pickles import (
    MAX_NAME,
    FilePart,
    LimitedReader,
    LimitError,
    Placeholder,
    Unpickler,
    as_dict,
)
from weightsmith.weights.tensor.dtypes import DType
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.strided import StoredSparseTensor, extent, file_view

MAX_TENSORS = 200_000
MAX_AXES = 32
MAX_ELEMENTS = 1 << 40
MAX_ZIP_DIRECTORY = 32 << 20

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_RESAVE = (
    "If you trust the file, load it with PyTorch and save only the weights: "
    "torch.save(model.state_dict(), path)."
)
# Each kind of storage: the type of its elements, and their size.
_STORAGES = {
    "Double": ("float64", 8), "Float": ("float32", 4), "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2), "Long": ("int64", 8), "Int": ("int32", 4), "Short": ("int16", 2),
    "Char": ("int8", 1), "Byte": ("uint8", 1), "Bool": ("bool", 1), "Untyped": ("uint8", 1),
    "ComplexDouble": ("complex128", 16), "ComplexFloat": ("complex64", 8), "QInt32": ("qint32", 4),
    "QInt8": ("qint8", 1), "QUInt8": ("quint8", 1), "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}  # fmt: skip
_REFUSED = {
    "qtensor": "is quantised. Save it after .dequantize().",
    "meta_tensor_no_storage": "is on the meta device and has no values. Save a loaded model.",
    "wrapper_subclass": "is a tensor subclass that wraps others. If it is one rank's shard, name "
    "the folder of all the ranks. Otherwise save it after .full_tensor() or .dequantize().",
}
_REBUILD = re.compile(r"torch\.(?:_utils|_tensor|tensor)\._rebuild_(\w+)|torch\.nn\.\w+\.Parameter")
_PLAIN_VALUE = re.compile(
    r"_codecs\.encode|builtins\.(set|frozenset|bytes|bytearray|complex)"
    r"|numpy\._?core\.multiarray\.scalar|torch\.(Size|device|bool|[bqu]*(int|float)\d\w*)"
)
WRAPPERS = (
    "state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "params",
    "weights",
)  # fmt: skip
_ZERO_SHARD = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_\w+_states\.pt$")
TRAINING_STATE = re.compile(
    r"(\w+_)?(optimizers?|optim|opt|schedulers?|scaler|rng|callbacks|loops|metrics|args|cfg|config"
    r"|hyper_parameters|hparams)(_(states?|state_dict|dict|[gd0-9]))*",
    re.IGNORECASE,
)


def read_pytorch(file: File) -> dict[str, LazyTensor]:
    """The weights, in the file's order. Tied ones are one object. No values are read yet."""
    if _ZERO_SHARD.search(file.label):
        raise InputError(f"{file.label} is only one rank's shard. Name its folder instead.")
    with parsing(file):
        archive = TorchArchive(file)
        return {name: archive.tensor(name, found) for name, found in archive.weights().items()}


@contextmanager
def parsing(file: File) -> Iterator[None]:
    """Whatever goes wrong in reading a pickle, or in using what it holds, names the file."""
    try:
        yield
    except InputError:
        raise
    except LimitError as error:
        raise InputError(f"{file.label} is too large to read safely: {error}. {_RESAVE}") from None
    except (
        ValueError, LookupError, TypeError, OverflowError, OSError, NotImplementedError,
        DeprecationWarning, struct.error, zipfile.BadZipFile,
    ) as error:  # fmt: skip
        raise InputError(
            f"{file.label} is cut short, damaged or not a PyTorch checkpoint "
            f"({ascii(str(error)[:200])[1:-1]}). Copy or download it again."
        ) from error


@dataclass(eq=False, repr=False, slots=True)
class _Storage(Placeholder):
    key: str = ""
    dtype: str = ""
    skipped: int = 0  # bytes before a view of a storage, which early versions of torch wrote


class TorchArchive:
    """What one call of `torch.save` wrote: a file, or `size` bytes of one. Use it in `parsing`."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        self._file = file
        self._bytes = FilePart(file, start, file.size if size is None else size)
        self._handle = file.open()  # held, so that the many small reads share it
        self._unpickler = Unpickler(self._persistent)
        self._itemsizes: dict[str, int] = {}
        self._places: dict[str, tuple[int, int]] = {}  # each storage's offset and size in bytes
        self._tied: dict[object, LazyTensor] = {}
        self.root = self._load_zip() if self._bytes.read(0, 2) == b"PK" else self._load_legacy()

    def weights(self, part: object = None) -> dict[str, Placeholder]:
        """What stands for each weight, in that part or else in the model's state dictionary."""
        if part is None:
            part = self._state_dict(self.root)
        tensors: dict[str, Placeholder] = {}
        for name, found in self._unpickler.placeholders(part, ""):
            extra = "_extra_state." in name or (name.endswith("_extra_state") and not _kind(found))
            if extra or _PLAIN_VALUE.fullmatch(found.name):
                continue
            if len(name.encode()) > MAX_NAME:  # encoding also refuses lone surrogates
                raise LimitError(f"a tensor's name has over {MAX_NAME} bytes")
            if len(tensors) == MAX_TENSORS:
                raise LimitError(f"it has over {MAX_TENSORS:,} tensors")
            if name in tensors:
                raise self._refusal(f"has two tensors named {name!r}. Rename one of them.")
            tensors[name] = found
        if not tensors:
            keys = listing((repr(str(key)) for key in as_dict(self.root) or ()), 20) or "none"
            raise self._refusal(f"holds no weights. Its keys are: {keys}. {_RESAVE}")
        return tensors

    def _refusal(self, reason: str, name: str | None = None) -> InputError:
        if name is None:
            return InputError(f"{self._file.label} {reason}")
        return InputError(f"{name!r} in {self._file.label} {reason}")

    def _load_zip(self) -> object:
        with zipfile.ZipFile(LimitedReader(self._bytes, 0, MAX_ZIP_DIRECTORY)) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
        pickles = [name for name in entries if name.rpartition("/")[2] == "data.pkl"]
        if not pickles:
            raise self._refusal("is a zip archive but not a PyTorch checkpoint. Unpack it first.")
        folder = min(pickles, key=len).removesuffix("data.pkl")
        if f"{folder}constants.pkl" in entries:
            raise self._refusal(f"is a TorchScript archive, for torch.jit.load. {_RESAVE}")
        order = entries.get(f"{folder}byteorder")
        if order and self._bytes.read(self._locate(order), min(order.file_size, 6)) != b"little":
            raise self._refusal(f"is not little-endian. {_RESAVE}")
        root = self._unpickler.load(
            LimitedReader(self._bytes, self._locate(entries[f"{folder}data.pkl"]))
        )
        for key in self._itemsizes:
            if entry := entries.get(f"{folder}data/{key}"):
                self._places[key] = self._locate(entry), entry.file_size
        return root

    def _locate(self, entry: zipfile.ZipInfo) -> int:
        """Where the bytes of a zip entry start."""
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
            raise self._refusal(f"was compressed or encrypted after it was saved. {_RESAVE}")
        header = self._bytes.read(max(entry.header_offset, 0), 30)
        magic, name_size, extra_size = struct.unpack("<4s22xHH", header)
        start: int = entry.header_offset + 30 + name_size + extra_size
        if magic != b"PK\3\4" or entry.header_offset < 0 or entry.file_size != entry.compress_size:
            raise ValueError("a zip entry has a bad header")
        if start + entry.file_size > self._bytes.size:
            raise ValueError("a zip entry runs past the end of the file")
        return start

    def _load_legacy(self) -> object:
        stream = LimitedReader(self._bytes)
        if self._bytes.read(257, 5) == b"ustar":
            raise self._refusal(f"is a tar archive, which is not supported. {_RESAVE}")
        first = self._unpickler.load(stream)
        if first != _LEGACY_MAGIC:
            asked = f" of {first.name!r}" if isinstance(first, Placeholder) else ""
            raise self._refusal(f"is a pickle{asked} that torch.save did not write. {_RESAVE}")
        _version, _system, root, keys = (self._unpickler.load(stream) for _ in range(4))
        offset = stream.tell()
        for key in keys:
            if not isinstance(key, str) or key not in self._itemsizes or key in self._places:
                raise ValueError("the list of storages is wrong")
            size = int.from_bytes(self._bytes.read(offset, 8), "little") * self._itemsizes[key]
            self._places[key] = offset + 8, size
            offset += 8 + size
            if offset > self._bytes.size:
                raise ValueError("a storage runs past the end of the file")
        return root

    def _persistent(self, reference: Any) -> object:
        match reference:
            case ("module", Placeholder() as module_class, *_):
                return module_class
            case ("storage", Placeholder(name), str(key), _, _, *_) if len(key) <= MAX_NAME:
                kind = name.rpartition(".")[2].removesuffix("Storage").lstrip("_")
                if kind not in _STORAGES:
                    raise self._refusal(f"asks for the unknown storage {name!r}. {_RESAVE}")
                dtype, itemsize = _STORAGES[kind]
                self._itemsizes.setdefault(key, itemsize)
                skipped = 0
                if len(reference) > 5 and (view := reference[5]):
                    skipped = counts([view[1]])[0] * itemsize
                return _Storage(name, key=key, dtype=dtype, skipped=skipped)
        raise ValueError("the pickle has a bad reference to a storage")

    def _state_dict(self, root: object) -> dict[Any, Any]:
        """The dictionary of weights, without what a training loop saved around it."""
        entries = as_dict(root)
        if entries is None:
            if _kind(root):
                held = "one unnamed tensor"
            elif isinstance(root, Placeholder):
                held = repr(root.name)
            else:
                held = f"a {type(root).__name__}"
            raise self._refusal(f"holds {held}, not a dictionary of weights. {_RESAVE}")
        for depth in range(3):
            entries = {
                key: value
                for key, value in entries.items()
                if _kind(value) or not TRAINING_STATE.fullmatch(str(key))
            }
            wrappers = [key for key in WRAPPERS if self._has_weights(as_dict(entries.get(key)))]
            if not wrappers:
                break
            others = [
                key
                for key, value in entries.items()
                if key != wrappers[0] and not _is_counter(key, value) and self._has_weights(value)
            ]
            if depth and others:  # parts of one model
                break
            if len(wrappers) > 1 and wrappers[0] != "state_dict":
                raise self._refusal(
                    f"has weights under each of {listing(map(repr, wrappers))}. "
                    "Save the ones that you mean in a file of their own."
                )
            names = listing(repr(str(key)) for key in others)
            if any(as_dict(entries[key]) for key in others):
                raise self._refusal(
                    f"has weights under {wrappers[0]!r}, and also under {names}. Save the ones "
                    "that you mean in a file of their own, as in "
                    f"torch.save(torch.load(path)[{wrappers[0]!r}], new_path)."
                )
            if others:  # loose tensors, such as a history of the loss
                warn(f"{self._file.label}: using {wrappers[0]!r}, and not {names}.")
            entries = as_dict(entries[wrappers[0]]) or {}
            if not any(as_dict(entries.get(key)) for key in WRAPPERS):
                break
        return entries

    def _has_weights(self, value: object) -> bool:
        return any(_kind(found) for _, found in self._unpickler.placeholders(value, ""))

    def tensor(self, name: str, found: Any, depth: int = 0) -> LazyTensor:
        """`depth` counts the calls that wrap this one, of which real files have two at most."""
        if depth > 4 or not isinstance(found, Placeholder):
            raise ValueError(f"{name} is not a well-formed tensor")
        match _kind(found), (found.args or ())[:8]:
            case "tensor" | "tensor_v2", (_Storage() as storage, *layout):
                return self._dense(name, storage, storage.dtype, layout[:3], layout[5:])
            case "tensor_v3", (_Storage() as storage, *layout) if len(layout) > 5:
                dtype = layout[5].name if isinstance(layout[5], Placeholder) else "unknown"
                return self._dense(name, storage, dtype.removeprefix("torch."), layout, layout[6:])
            case "parameter" | "parameter_with_state" | "device_tensor_from_cpu_tensor", (data, *_):
                return self.tensor(name, data, depth + 1)
            case "from_type" | "from_type_v2", (Placeholder(inner), Placeholder(cls), args, state):
                if cls != "torch.Tensor" and self._has_weights(state):
                    raise self._refusal(_REFUSED["wrapper_subclass"], name)
                return self.tensor(name, Placeholder(inner, args), depth + 1)
            case "sparse_tensor", (Placeholder(args=(str(layout_name),)), tuple(parts)):
                return self._sparse(name, layout_name.removeprefix("torch.sparse_"), parts, depth)
            case kind, _ if kind in _REFUSED:
                raise self._refusal(_REFUSED[kind], name)
        raise self._refusal(
            f"is not a plain tensor: the pickle asks for {found.name!r}, and weightsmith runs no "
            f"code from a file. {_RESAVE}",
            name,
        )

    def _dense(
        self, name: str, storage: _Storage, type_name: str, layout: list[Any], flags: list[Any]
    ) -> LazyTensor:
        if type_name not in DType.__members__:
            raise self._refusal(f"has the unsupported type {type_name!r}. Convert it.", name)
        if flags and any((as_dict(flags[0]) or {}).values()):
            advice = "Save it after .resolve_neg() and .resolve_conj()."
            raise self._refusal(f"is a negated view, or a conjugated one. {advice}", name)
        dtype, shape, strides = DType[type_name], shape_of(layout[1]), counts(layout[2])
        if len(strides) != len(shape) or storage.key not in self._places:
            raise ValueError(f"{name} lacks its strides or its data")
        start, size = self._places[storage.key]
        start += self._bytes.start
        if 0 in shape:
            return file_view(name, shape, strides, dtype, self._file, start)
        skipped = storage.skipped + counts(layout[:1])[0] * dtype.itemsize
        if skipped + extent(shape, strides) * dtype.itemsize > size:
            raise ValueError(f"{name} reaches past the end of its data")
        # An axis of length 1 may have any stride, which must not keep two views from being tied.
        pairs = zip(shape, strides, strict=True)
        strides = tuple(step if length > 1 else 0 for length, step in pairs)
        tensor = file_view(name, shape, strides, dtype, self._file, start + skipped)
        return self._tied.setdefault((start + skipped, dtype, shape, strides), tensor)

    def _sparse(self, name: str, layout: str, data: tuple[Any, ...], depth: int) -> LazyTensor:
        if layout not in ("coo", "csr", "csc"):
            raise self._refusal("has an unsupported layout. Save it after .to_dense().", name)
        count = 2 if layout == "coo" else 3
        shape = shape_of(data[count])
        parts = [self.tensor(name, part, max(depth + 1, 4)) for part in data[:count]]
        if any(part.nbytes > self._bytes.size for part in parts):
            raise LimitError(f"the sparse tensor {name!r} has parts larger than the file")
        tensor = StoredSparseTensor(shape, layout, parts, f"{name} in {self._file.label}")
        return self._tied.setdefault((layout, shape, *parts), tensor)


def _kind(value: object) -> str:
    """What follows `_rebuild_` in the call that makes a tensor. Empty for any other value."""
    if isinstance(value, Placeholder) and (match := _REBUILD.fullmatch(value.name)):
        return match[1] or "parameter"
    return ""


def _is_counter(key: object, value: Any) -> bool:
    """Whether a tensor beside the state dictionary is a loss, a step or a generator's state."""
    scalar = _kind(value) == "tensor_v2" and (value.args or ())[2:3] == ((),)
    return scalar or bool(TRAINING_STATE.fullmatch(str(key)))


def counts(values: Any) -> Shape:
    if isinstance(values, Placeholder) and values.name == "torch.Size" and values.args:
        values = values.args[0]
    if len(values) > MAX_AXES:
        raise LimitError(f"a tensor has over {MAX_AXES} axes")
    if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise ValueError("a tensor has a bad size, stride or offset")
    return tuple(values)


def shape_of(values: object) -> Shape:
    shape = counts(values)
    if math.prod(length or 1 for length in shape) > MAX_ELEMENTS:
        raise LimitError(f"a tensor has over {MAX_ELEMENTS:,} elements")
    return shape
