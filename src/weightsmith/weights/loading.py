"""Turning whatever names or holds a model into a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError, warn
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_folders import (
    has_adapter_files,
    holds_adapter,
    is_diffusers_adapter,
    is_model_folder,
    mixed_refusal,
    model_among,
    model_beside_adapter,
)
from weightsmith.weights.interop.adapter_names import is_factor
from weightsmith.weights.interop.quantization import dequantized
from weightsmith.weights.io.locations import Location, model_in, not_found, open_hub_folder
from weightsmith.weights.io.stored import open_side_files, open_stored, read_folder
from weightsmith.weights.io.weight_files import NoWeightsError
from weightsmith.weights.tensor.wrapping import is_module, kept_tensors

if TYPE_CHECKING:
    from weightsmith.weights.interop.adapters.adapter import Adapter
    from weightsmith.weights.kinship import Relatedness


def load(source: Any, *, revision: str | None = None, allow_crimes: bool = False) -> Checkpoint:
    """Open a model lazily. Only headers and the config are read now.

    `source` is a folder, a safetensors or PyTorch file, a Hub id with an optional `@revision`,
    `base+adapter`, an adapter alone, a mapping of torch tensors or NumPy arrays, or an
    `nn.Module`. A path that exists is never taken for a Hub id. Torch tensors are not copied, and
    are refused if they change before they are read. Stored FP8 weights are multiplied by their
    scales. `allow_crimes` applies an adapter even to a model that is unrelated to its base.
    """
    if revision is not None and (not isinstance(source, str) or local_path(source)):
        raise InputError(
            "Only a Hub id has revisions. Check out that revision, or drop the argument."
        )
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str):
        if revision is not None:
            source = Location(source, revision)
        return ModelLoader(allow_crimes=allow_crimes).load(source)
    if isinstance(source, os.PathLike):
        if not local_path(os.fspath(source)):
            raise not_found(os.fspath(source))
        return ModelLoader(allow_crimes=allow_crimes).load(Location(os.fspath(source)))
    if is_module(source):
        from weightsmith.weights.interop.live import load_module

        _refuse_live_adapters(source)
        return load_module(source)
    if isinstance(source, Mapping):
        return Checkpoint(kept_tensors(source), name="a state dict")
    raise InputError(
        f"Cannot load a {type(source).__name__}. Give a path, a Hub id, a mapping of tensors or "
        "an nn.Module."
    )


def load_adapter(source: str | os.PathLike[str], base: Checkpoint | None = None) -> Adapter:
    """Open an adapter of any dialect: a folder, a file or a Hub id. Only GGUF may need a base."""
    return ModelLoader().adapter(Location(os.fspath(source), literal=False), base)


def is_adapter(source: Any) -> bool:
    """Whether this names an adapter alone, and not a model or `base+adapter`."""
    return isinstance(source, str | os.PathLike) and ModelLoader().names_adapter(os.fspath(source))


def _refuse_live_adapters(model: Any) -> None:
    for module in model.modules():
        if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
            raise InputError(
                f"This {type(model).__name__} holds peft's adapter layers. Pass "
                "model.merge_and_unload(), or save the adapter and load 'base+adapter'."
            )


class ModelLoader:
    """Gives one object for one model, however it is spelt, so that it is read only once."""

    def __init__(
        self,
        beside: Path | None = None,
        given: Mapping[str, Checkpoint] | None = None,
        allow_crimes: bool = False,
    ) -> None:
        self.allow_crimes = allow_crimes
        self.warn: Callable[[str], None] = warn  # a strict merge makes these errors
        self._verdicts: dict[Hashable, Relatedness] = {}
        self.given = given or {}
        self.named = dict(self.given)  # these win over paths
        self._beside = beside
        self._loaded: dict[Hashable, Checkpoint] = {}
        self._stored: dict[Location, Checkpoint] = {}
        self._adapters: dict[Location, Adapter] = {}
        self._mixed_repositories: dict[Location, str] = {}  # the model's file beside an adapter
        self._awaiting_base: set[tuple[Location, ...]] = set()

    def load(self, model: str | Location | Checkpoint, lora: Location | None = None) -> Checkpoint:
        """The model's true values: dequantised, and with any adapter applied."""
        if isinstance(model, str):
            model, written = self.split(model)
            base = self.load(model, written)
        elif isinstance(model, Checkpoint):
            base = self._usable(model, model)
        elif model.name in self.named:
            base = self.named[model.name]
        elif lora and (whole := model_beside_adapter(local_path(model.name, self._beside))):
            base = self._open(Location(str(whole)))  # as in `X+X`
        else:
            base = self._open(model, gets_adapter=lora is not None)
        if lora is None:
            return base
        return self._apply(base, self.adapter(lora, base))

    def load_tokenizer(
        self, model: str | Location | Checkpoint, lora: Location | None
    ) -> Checkpoint:
        """Like `load`, but a folder with no weights will do."""
        try:
            return self.load(model, lora)
        except NoWeightsError:
            if lora or isinstance(model, Checkpoint):
                raise
            place = Location(model, literal=False) if isinstance(model, str) else model
            return open_side_files(place, self._beside)

    def split(self, text: str) -> tuple[Location, Location | None]:
        """The two sides of `base+adapter`, or a model alone."""
        if "+" not in text or text in self.named or local_path(text, self._beside):
            return Location(text, literal=False), None
        parts = [part.strip() for part in text.split("+")]
        if len(parts) > 2 or not all(parts):
            raise InputError(
                f"{text} is not a path that exists, nor `base+adapter` with one +. In a recipe, "
                "write paths that hold a + as {model: {path: ...}, lora: {path: ...}}."
            )
        return Location(parts[0], literal=False), Location(parts[1], literal=False)

    def _open(self, location: Location, gets_adapter: bool = False) -> Checkpoint:
        location = self._within_run(location)
        path = local_path(location.name, self._beside)
        key = path.resolve() if path else location
        if key not in self._loaded:
            self._loaded[key] = self._read(location, path)
        if location in self._mixed_repositories and not gets_adapter:
            name, file = self._loaded[key].name, self._mixed_repositories[location]
            raise mixed_refusal(name, f"Name the {file} of a downloaded copy")
        return self._loaded[key]

    def _read(self, location: Location, path: Path | None) -> Checkpoint:
        if path and has_adapter_files(path):
            return self._on_own_base(location)
        if path:
            stored = self._open_stored(location)
            if stored.config is None and any(map(is_factor, stored)):
                return self._on_own_base(location)
            return self._usable(stored.locations, stored)
        folder = open_hub_folder(location)
        if is_diffusers_adapter(folder.names):
            return self._on_own_base(location)
        stored = read_folder(folder)
        if holds_adapter(stored):
            return self._on_own_base(stored.locations[0])
        if file := model_among(folder.names | folder.uncached):
            self._mixed_repositories[location] = file
        return self._usable(stored.locations, stored)

    def _open_stored(self, location: Location) -> Checkpoint:
        """To tell an adapter from a model, its headers are read. They are not read again."""
        if location not in self._stored:
            self._stored[location] = open_stored(location, self._beside)
        return self._stored[location]

    def _usable(self, key: Hashable, checkpoint: Checkpoint) -> Checkpoint:
        if key not in self._loaded:
            for name in checkpoint:
                if is_factor(name):
                    raise InputError(
                        f"{checkpoint.name} holds LoRA factors, such as {name}, and only their "
                        "products can be merged. Save the adapter with peft's save_pretrained(), "
                        "which writes adapter_config.json, and name it as base+adapter."
                    )
            self._loaded[key] = dequantized(checkpoint)
        return self._loaded[key]

    def names_adapter(self, text: str) -> bool:
        model, lora = self.split(text)
        return lora is None and self.is_adapter(model)

    def is_adapter(self, location: Location) -> bool:
        if location.name in self.named:
            return False
        location = self._within_run(location)
        if path := local_path(location.name, self._beside):
            if has_adapter_files(path):
                return True
            if _is_gguf_file(path):
                from weightsmith.weights.gguf.parts import is_adapter_file

                return is_adapter_file(path)
            if is_model_folder(path):
                return False
            stored = self._open_stored(location)
            return stored.config is None and any(map(is_factor, stored))
        folder = open_hub_folder(location)
        return is_diffusers_adapter(folder.names) or holds_adapter(read_folder(folder))

    def adapter(self, location: Location, base: Checkpoint | None = None) -> Adapter:
        """Only a GGUF adapter may need its `base`."""
        from weightsmith.weights.interop.adapters.opening import open_adapter

        location = self._within_run(location)
        path = local_path(location.name, self._beside)
        if base is not None and path and _is_gguf_file(path):
            from weightsmith.weights.gguf.adapters import open_for_base

            return open_for_base(path, base)
        if location not in self._adapters:
            self._adapters[location] = open_adapter(location, self._beside)
        return self._adapters[location]

    def _within_run(self, location: Location) -> Location:
        """The folder of a training run stands for what it made."""
        location = location.parsed(self._beside)
        path = local_path(location.name, self._beside)
        if path and (inner := model_in(str(path))) != str(path):
            return Location(inner)
        return location

    def _on_own_base(self, location: Location) -> Checkpoint:
        adapter = self.adapter(location)
        place = adapter.stored.locations
        if place in self._awaiting_base:
            raise InputError("It names itself as its base.")
        self._awaiting_base.add(place)
        try:
            base = self._open(adapter.base())
        except InputError as error:
            raise InputError(
                f"Cannot load the base of the adapter {adapter.name}: {error} To name another "
                f"base, write BASE+{adapter.name}."
            ) from error
        finally:
            self._awaiting_base.discard(place)
        return self._apply(base, adapter)

    def _apply(self, base: Checkpoint, adapter: Adapter) -> Checkpoint:
        from weightsmith.weights.interop.adapters.applying import apply_adapter
        from weightsmith.weights.interop.adapters.lineage import compare_with_own_base

        # One folder may hold several adapters, each in a file of its own.
        places = frozenset(path.resolve() for path in adapter.stored.inputs)
        key = base, places, adapter.stored.weights_file
        if key not in self._loaded:
            self._loaded[key] = apply_adapter(base, adapter)
        if key not in self._verdicts:
            self._verdicts[key] = compare_with_own_base(adapter, base, self._beside)
        self._check_base(base, adapter, self._verdicts[key])
        return self._loaded[key]

    def _check_base(self, base: Checkpoint, adapter: Adapter, verdict: Relatedness) -> None:
        if verdict.is_unrelated:
            fault = (
                f"{adapter.name} was trained on {adapter.base_name}, and {base.name} does not "
                f"descend from that base: their weights are unrelated ({verdict.evidence})."
            )
            if not self.allow_crimes:
                raise InputError(
                    f"{fault} Apply the adapter to its own base, or to a fine-tune of that. To "
                    "apply it all the same, set `allow_crimes` in the recipe or in `ws.load`."
                )
            self.warn(f"{fault} The adapter is applied all the same.")
        elif not verdict.is_related and adapter.has_other_base(base, self._beside):
            self.warn(
                f"{adapter.name} was trained on {adapter.base_name}, and is applied to "
                f"{base.name}. The two cannot be compared here, so check that it is that base, or "
                "a fine-tune of it."
            )


def _is_gguf_file(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()
