"""`ws.Predictor`: using a merge that an experiment has left, and the files that this needs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch.nn import functional

from weightsmith.config.choices import unknown
from weightsmith.config.components import build_block
from weightsmith.config.documents import Document
from weightsmith.config.spec import Spec, validate
from weightsmith.data import TRANSFORMS
from weightsmith.data.collation import pad, to_device
from weightsmith.data.transforms import is_image, to_tensor
from weightsmith.errors import InputError
from weightsmith.models.devices import find_device
from weightsmith.models.heads import FittedHead
from weightsmith.models.pool import ModelPool
from weightsmith.tasks.dense import as_image, scaled_to
from weightsmith.tasks.generation import written
from weightsmith.text import file_name
from weightsmith.weights.formats.side_files import content, read_json
from weightsmith.weights.loading import load

PREDICTOR_FILE = "predictor.json"
FORMAT = 1
_DENSE = "segmentation", "depth", "surface_normals"
# These go to outside loaders, which can be told to run code, so a file may not set them.
_OF_LOADERS = "options", "processor"


def head_file(task: str) -> str:
    return f"heads/{file_name(task)}.safetensors"


class TaskUse(Spec):
    """What it takes to predict for a task, without its data."""

    model_config = ConfigDict(extra="ignore")

    kind: str = ""
    labels: tuple[str, ...] | None = None
    preprocess: tuple[Any, ...] = ()
    prefix: str = ""
    separator: str = ""
    max_new_tokens: PositiveInt = 128
    until: tuple[str, ...] = ()


class Manifest(Spec):
    model_config = ConfigDict(extra="ignore")

    format: int = FORMAT
    model: dict[str, Any] | None = None  # none for a live module
    tasks: dict[str, TaskUse] = Field(min_length=1)


class Predictor:
    """A merged model with each task's head and labels.

    `model` is laid over the block that the merge was scored with, or is a live module of its kind.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, model: Any = None, device: str = "auto"
    ) -> None:
        checkpoint = load(path)
        if (file := checkpoint.files.get(PREDICTOR_FILE)) is None:
            raise InputError(
                f"{path} has no {PREDICTOR_FILE}. Name one of the merges of `weightsmith run`."
            )
        stored, label = read_json(file), f"{path}/{PREDICTOR_FILE}"
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise InputError(
                f"{label} is in format {stored['format']}. Upgrade weightsmith for it."
            )
        manifest = validate(Manifest, Document(stored, label))
        self._uses, self._device = manifest.tasks, find_device(device)
        self._heads = {
            name: FittedHead.from_bytes(content(head), f"{path}/{head_file(name)}")
            for name in self._uses
            if (head := checkpoint.files.get(head_file(name))) is not None
        }
        if isinstance(model, torch.nn.Module):
            pool = ModelPool(model)
            pool._set("base", checkpoint)
        elif manifest.model is None and model is None:
            raise InputError(f"{path} was a live module. Pass one of its kind as `model`.")
        else:
            pool = ModelPool(
                checkpoint, model=without_loaders(manifest.model or {}) | (model or {})
            )
        self._family = pool._family(next((head.shape for head in self._heads.values()), None))
        self._family.module.to(self._device).eval()
        for name, use in self._uses.items():
            if self._family.has_heads and use.kind and name not in self._heads:
                raise InputError(f"{path} lacks {head_file(name)}. Run the experiment again.")

    @property
    def labels(self) -> dict[str, tuple[str, ...] | None]:
        """Each task's name, and the classes that it has."""
        return {name: use.labels for name, use in self._uses.items()}

    def predict(self, task: str, inputs: Sequence[Any], *, batch_size: int = 32) -> list[Any]:
        """A label, number, text or map for each input: a text, a pair of texts, a chat, a PIL
        image or an array. For a task of your own, it is the model's output."""
        if task not in self._uses:
            raise unknown("task", task, self._uses)
        if isinstance(inputs, str) or not hasattr(inputs, "__len__"):
            raise InputError("`inputs` is a list. Put a single one in brackets.")
        if task in self._heads:
            self._family.set_head(self._heads[task])
        use, inputs = self._uses[task], list(inputs)
        steps = [build_block(TRANSFORMS, _written(step)) for step in use.preprocess]
        results: list[Any] = []
        for start in range(0, len(inputs), batch_size):
            values = [_as_tensor(value, use) for value in inputs[start : start + batch_size]]
            for step in steps:
                values = [step(value) for value in values]
            with torch.no_grad():
                results += self._answers(use, values)
        return results

    def _answers(self, use: TaskUse, values: list[Any]) -> Iterator[Any]:
        model, inputs = self._family.module, self._family.inputs
        if use.kind in ("causal_lm", "seq2seq", "lm_eval"):
            prompts = [self._prompt(use, value) for value in values]
            yield from written(model, inputs, prompts, use.max_new_tokens, use.until)
        elif use.kind in _DENSE:
            for image in values:  # one at a time, since their sizes may differ
                output = scaled_to(self._output([image]), image.shape[1:])[0].cpu()
                if use.kind == "surface_normals":
                    yield functional.normalize(output, dim=0)
                else:
                    yield output.argmax(0) if use.kind == "segmentation" else output[0]
        else:
            for output in self._output(values).cpu():
                if use.kind == "classification":
                    number = int(output.argmax())
                    yield use.labels[number] if number < len(use.labels or ()) else number  # type: ignore[index]
                else:
                    yield output.squeeze().tolist() if use.kind else output

    def _output(self, values: list[Any]) -> torch.Tensor:
        model, inputs = self._family.module, self._family.inputs
        batch = pad([*map(inputs, values)], {"input_ids": getattr(inputs, "pad_id", 0)})
        batch = to_device(batch, self._device)
        output = model(**batch) if isinstance(batch, dict) else model(batch)
        return getattr(output, "logits", output)

    def _prompt(self, use: TaskUse, value: Any) -> list[int]:
        tokenizer = self._family.inputs.tokenizer
        if isinstance(value, list):
            text = tokenizer.apply_chat_template(value, add_generation_prompt=True, tokenize=False)
            return list(tokenizer(text, add_special_tokens=False)["input_ids"])
        if not isinstance(value, str):
            raise InputError(f"A prompt is a text or a list of messages, not {value!r:.60}.")
        text = use.prefix + value + (use.separator if value[-1:].strip() else "")
        ids = list(self._family.inputs(text)["input_ids"])
        is_closed = use.kind != "seq2seq" and ids[1:][-1:] == [tokenizer.eos_token_id]
        return ids[:-1] if is_closed else ids


def without_loaders(block: Any) -> Any:
    if isinstance(block, Mapping):
        return {key: without_loaders(x) for key, x in block.items() if key not in _OF_LOADERS}
    return [*map(without_loaders, block)] if isinstance(block, list) else block


def _as_tensor(value: Any, use: TaskUse) -> Any:
    if use.kind in _DENSE:
        return as_image(value)
    if isinstance(value, str) or (isinstance(value, tuple | list) and _holds_text(value)):
        return value if use.kind == "causal_lm" or isinstance(value, str) else tuple(value)
    if is_image(value) or not hasattr(value, "dtype"):
        return to_tensor(value)
    value = torch.as_tensor(value)  # other integers may be ids for an embedding
    return to_tensor(value) if value.dtype in (torch.uint8, torch.float64) else value


def _holds_text(values: Sequence[Any]) -> bool:
    return any(isinstance(value, str | dict) for value in values)


def _written(step: Any) -> Any:
    if isinstance(step, str) and step.startswith("<"):
        raise InputError(
            f"This task was preprocessed by the live function {step}, which is not saved. Register "
            "it under a name, and run the experiment with that."
        )
    return step
