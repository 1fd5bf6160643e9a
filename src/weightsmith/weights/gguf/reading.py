"""A GGUF model as a checkpoint, with transformers' names, a config and a tokenizer."""

from __future__ import annotations

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, warn, with_place
from weightsmith.runtime.fs.files import File
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.gguf.configs import config_of
from weightsmith.weights.gguf.parts import GgufSource
from weightsmith.weights.gguf.rope import FACTOR_TENSORS
from weightsmith.weights.gguf.settings import LARGEST_HEAD, settings_of
from weightsmith.weights.gguf.tensors import transformers_tensors
from weightsmith.weights.gguf.tokenizer_files import tokenizer_files
from weightsmith.weights.tensor.dtypes import Array
from weightsmith.weights.tensor.lazy import LazyTensor


def read_model(file: File, stored: GgufSource) -> Checkpoint:
    if str(stored.metadata.get("general.type")) == "imatrix":
        raise InputError(
            f"{file.label} is an importance matrix, not a model. Give it as --imatrix."
        )
    tensors = dict(stored.tensors)
    try:
        factors = {
            name: _factors(name, tensors.pop(name)) for name in FACTOR_TENSORS if name in tensors
        }
        config = config_of(stored.metadata, {n: x.shape for n, x in tensors.items()}, factors)
        tensors = transformers_tensors(settings_of(config), tensors)
    except InputError as error:
        raise with_place(error, f"Cannot read {file.label}") from None
    files = tokenizer_files(stored.metadata, file.label)
    if quantised := [kind for kind, _ in stored.sizes.most_common() if kind.dtype is None]:
        warn(
            f"{file.label} is quantised, mostly as {quantised[0]}, so its weights are only close "
            "to the model's own. For a merge, use the 16-bit model if you have it.",
            WeightsmithNote,
        )
    return Checkpoint(tensors, config, files)


def _factors(name: str, tensor: LazyTensor) -> Array:
    if tensor.ndim != 1 or not 0 < tensor.size <= LARGEST_HEAD:
        raise InputError(f"Its {name} has the impossible shape {list(tensor.shape)}.")
    return tensor.numpy()
