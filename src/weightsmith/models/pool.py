"""`ws.ModelPool`."""

from __future__ import annotations

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightsmith.config.choices import unknown
from weightsmith.config.components import Component, build_block, checked
from weightsmith.data import DATASETS
from weightsmith.data.splits import Phase, Splits, phase_named
from weightsmith.errors import InputError, WeightsmithNote
from weightsmith.merging.api import merge
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import Base
from weightsmith.models import MODELS
from weightsmith.models.entries import (
    Entry,
    plain_module,
    stored_path,
    usual_type,
    write_for_loading,
)
from weightsmith.models.family import Family
from weightsmith.models.heads import FittedHead, Head, Headed
from weightsmith.models.keys import build_family, takes_path
from weightsmith.reports.results import BASE
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.loading import load
from weightsmith.weights.output.destination import staged_folder
from weightsmith.weights.output.layout import foreign_entries


class ModelPool(Mapping[str, Checkpoint]):
    """A base and named experts, loaded on demand. As a mapping, it gives each expert's weights.

    Each is a path, a Hub id, `modelscope:ID`, a live module, a lazy checkpoint, a `{type: ...}`
    block to build, or a `{path: ..., dtype: ...}` block. `model` is the block that builds them all,
    by default as the base's files suggest. `data` names data sets. `processor` is the tokenizer or
    image processor of a live base. No live module is ever changed.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        base: Any,
        experts: Mapping[str, Any] | None = None,
        *,
        model: str | Mapping[str, Any] | None = None,
        data: Mapping[str, Any] | None = None,
        processor: Any = None,
        seed: int = 0,
    ) -> None:
        self._template = Entry.of(base)  # what the modules are built from
        self._block = {"type": model} if isinstance(model, str) else dict(model or {})
        self._entries = {BASE: self._template}
        self._weights: dict[Entry, Checkpoint] = {}
        self._data = dict(data or {})
        self._processor = processor
        self._seed = seed
        for name, expert in (experts or {}).items():
            self.add(name, expert)

    def add(self, name: str, model: Any) -> None:
        """Add an expert."""
        if name in self._entries:
            raise InputError(f"The pool has a model named {name!r} already. Choose another name.")
        self._entries[name] = Entry.of(model)

    @property
    def base(self) -> Checkpoint:
        return self[BASE]

    def __getitem__(self, name: str) -> Checkpoint:
        return self._weights_of(self._entry(name))

    def __contains__(self, name: object) -> bool:
        return name != BASE and name in self._entries

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._entries if name != BASE)

    def __len__(self) -> int:
        return len(self._entries) - 1

    def __repr__(self) -> str:
        return f"<ModelPool of a base and the experts {list(self)}>"

    def load(self, model: Any = BASE, /, **arguments: Any) -> nn.Module:
        """A new live module, with any head that it was saved with, by name or from a block.

        `arguments`, such as `dtype`, are laid over the pool's `model`.
        """
        return self._restored(model, arguments).module.eval()

    def save(self, model: Any, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a named model, or any other, with its head and its tokenizer or processor."""
        entry = self._entry(model) if isinstance(model, str) else Entry.of(model)
        inputs = [p for x in {entry, self._template} for p in self._weights_of(x).inputs]
        family = self._restored(model, {})
        with staged_folder(
            out := Path(folder).expanduser(),
            size=sum(x.nbytes for x in family.module.parameters()),
            inputs=inputs,
            overwrite=overwrite,
            sync=True,
            foreign_entries=foreign_entries,
        ) as staged:
            family.save(staged)
        return out

    def merge(self, method: str, **settings: Any) -> Checkpoint:
        """`ws.merge` of all the experts. Methods that have no use for a base get none."""
        base = None if METHODS[method].base is Base.ORDINARY else self.base
        return merge(method, self.values(), **{"base": base, **settings})

    def processor(self) -> Any:
        """The base's tokenizer or image processor."""
        inputs = self._family(None).inputs
        if (found := inputs.processor if inputs.tokenizer is None else inputs.tokenizer) is None:
            raise InputError("This model is fed tensors, and has no tokenizer or processor.")
        return found

    def has_data(self, split: str, name: str | None = None) -> bool:
        """Whether the named data, or else any, has a train, validation or test split."""
        names = self._data if name is None else [name]
        return any(getattr(self._splits(x), _phase(split)) is not None for x in names)

    def data(self, name: str, split: str = "train") -> Any:
        if not self.has_data(split, name):
            raise unknown(f"split of {name}", split, [x for x in Phase if self.has_data(x, name)])
        return getattr(self._splits(name), _phase(split))

    def _splits(self, name: str) -> Splits:
        if name not in self._data:
            raise _UnknownNameError(*unknown("data set", name, self._data).problems)
        self._data[name] = splits = Splits.of(build_block(DATASETS, self._data[name]))
        return splits

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            known = ", ".join(self._entries)
            raise _UnknownNameError(f"The pool has no model {name!r:.80}. It has: {known}.")
        return self._entries[name]

    def _set(self, name: str, model: Any) -> None:
        """Give a name other weights. The base's first files still say how to build."""
        self._entries[name] = Entry.of(model)

    def _weights_of(self, entry: Entry) -> Checkpoint:
        if entry not in self._weights:
            is_built = entry.is_built or (entry is self._template and "start_from" in self._block)
            self._weights[entry] = (
                load(self._family(None, entry).backbone) if is_built else entry.weights()
            )
        return self._weights[entry]

    def _restored(self, model: Any, arguments: Mapping[str, Any]) -> Family:
        entry = self._entry(model) if isinstance(model, str) else Entry.of(model)
        family = self._family(None, entry, arguments)
        if saved := self._head_of(entry, family):
            family = self._family(saved.shape, entry, arguments)
            family.set_head(saved)
        return family

    def _head_of(self, entry: Entry, family: Family) -> FittedHead | None:
        """The head that came with an entry."""
        if isinstance(entry.source, Headed):
            own = Family(entry.source)
            if not own.head_tensors():
                return None
            own.head = Head(len(own.output_layer().weight), entry.source.labels)
            return own.fitted_head()
        return None if entry.source is None else family.head_of(Entry(entry.source).weights())

    def _family(
        self,
        head: Head | None,
        entry: Entry | None = None,
        arguments: Mapping[str, Any] | None = None,
        trains: bool = False,
    ) -> Family:
        """A new model that holds an entry's shared weights, by default the base's."""
        entry = entry or self._entries[BASE]
        component, is_filled = self._component(entry, head, arguments or {})
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", WeightsmithNote
            )  # that a head starts from random values
            torch.default_generator.manual_seed(self._seed)
            family = build_family(component, head, adapts=False)
            if self._template.source is not None:
                family.first_config = self._source.config
            if not is_filled:
                weights = entry.weights()
                family = family.shaped_for(weights)
                family.fill(weights)
            if trains and not component.is_live:
                with component.blamed():
                    component.settings.adapt(family)
                # An adapter must name the very base that it was trained on.
                family.saves_adapter &= entry is self._template and self._is_stored
        return family

    def _component(
        self, entry: Entry, head: Head | None, arguments: Mapping[str, Any]
    ) -> tuple[Component, bool]:
        """What builds an entry's model, and whether that gives it the entry's weights."""
        builder = entry if entry.source is None else self._template
        block: dict[str, Any] = {}
        for layer in self._block, builder.block, entry.block, arguments:
            is_other = "type" in layer and layer["type"] != block.get("type", layer["type"])
            block = {**({} if is_other else block), **layer}
        is_filled = entry is builder or entry.source is None or "start_from" in entry.block
        if "type" not in block:
            if kind := usual_type(self._source, head):
                block["type"] = kind
            elif isinstance(builder.source, nn.Module) and not block.keys() - {"dtype"}:
                module = copy.deepcopy(plain_module(builder.source))
                if dtype := block.get("dtype"):
                    module.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
                return checked(MODELS, module), is_filled
            else:
                raise InputError(
                    f"{self._source.name} does not tell how to build it. Give its `type` as "
                    "`model`; `weightsmith list models` shows the names."
                )
        if isinstance(block.get("dtype"), torch.dtype):
            block["dtype"] = str(block["dtype"]).removeprefix("torch.")
        if builder.source is not None and takes_path(block["type"]):
            block["path"] = self._path
        elif builder.source is not None:
            is_filled = "start_from" in block and is_filled
        return checked(MODELS, block), is_filled

    @cached_property
    def _takes_heads(self) -> bool:
        component, _ = self._component(self._template, Head(1), {})
        return not component.is_live and component.takes("head")

    def _built_as(self, head: Head | None) -> Component:
        """Settle the family, which a first task's head may decide."""
        component, _ = self._component(self._template, head, {})
        if not component.is_live and "type" not in {**self._block, **self._template.block}:
            self._block["type"] = component.name
        return component

    @cached_property
    def _is_stored(self) -> bool:
        return self._template.source is not None and stored_path(self._source) is not None

    @cached_property
    def _source(self) -> Checkpoint:
        """The base's files, as they are."""
        return Entry(self._template.source).weights()

    @cached_property
    def _path(self) -> str:
        if path := stored_path(self._source):
            return path
        self._scratch = tempfile.TemporaryDirectory(prefix="weightsmith-")
        folder = Path(self._scratch.name, BASE)
        write_for_loading(self._template, self._source, self._processor, folder)
        return str(folder)


class _UnknownNameError(InputError, KeyError):
    """A `KeyError` too, as a mapping must raise."""


def _phase(split: str) -> Phase:
    if (phase := phase_named(split)) is None:
        raise unknown("split", split, Phase)
    return phase
