"""The one form that every dialect of adapter is read into, and written from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weightsmith.config.paths import local_path
from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.changes import Change, TokenRows
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.io.locations import Location
from weightsmith.weights.signatures import BaseSignature
from weightsmith.weights.tensor.lazy import LazyTensor

ADAPTER_CONFIG = "adapter_config.json"
# Not config.json, with which transformers would take the folder for a whole model.
LABELS = "adapter_labels.json"
BASE_KEY = "base_model_name_or_path"
MERGE_IN_PEFT = "Merge the adapter with peft's merge_and_unload(), save that model and use it."


@dataclass(frozen=True)
class Adapter:
    """Names are those of the model that it was trained on. A module is a weight less `.weight`.

    A diffusion model's modules start with their component, as in `unet/conv_in`. One expert of a
    fused tensor has its number in brackets, as in `mlp.experts.down_proj[3]`.
    """

    changes: Mapping[str, Change]  # by module
    # Its name, side files and header, and its tensors as its dialect stores them.
    stored: Checkpoint = field(default_factory=lambda: Checkpoint({}, name="an adapter"))
    settings: Json = field(default_factory=dict)  # under the keys of peft's config
    dialect: str = "peft"
    # These overwrite the base's own tensors, and so whatever is tied to them.
    overwritten: Mapping[str, LazyTensor] = field(default_factory=dict)
    # These take the place of the base's under one name only.
    copies: Mapping[str, LazyTensor] = field(default_factory=dict)
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)  # by module
    extra_files: tuple[str, ...] = ()  # further files whose tensors it holds
    signature: BaseSignature | None = None  # of the base that it was trained on

    @property
    def whole(self) -> dict[str, LazyTensor]:
        return {**self.overwritten, **self.copies}

    @property
    def tensor_names(self) -> list[str]:
        """The tensors that it changes or replaces."""
        return [*self.whole, *(f"{module}.weight" for module in [*self.changes, *self.token_rows])]

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def base_name(self) -> str:
        """For messages."""
        name, revision = map(self.settings.get, (BASE_KEY, "revision"))
        if not name:
            return "an unnamed base"
        if revision:
            return f"{name}@{revision}"
        return str(name)

    def base(self) -> Location:
        name, revision = map(self.settings.get, (BASE_KEY, "revision"))
        if not name or not isinstance(name, str):
            raise InputError("It does not say which model it was trained on.")
        if self.signature is not None and (path := local_path(self.signature.links.get(name, ""))):
            return Location(str(path.parent.resolve() / path.name))
        return Location(name, str(revision) if revision else None)

    def has_other_base(self, base: Checkpoint, beside: Path | None) -> bool:
        """Whether its config names another model, for when no weights can be compared."""
        if len(base.locations) != 1 or not isinstance(self.settings.get(BASE_KEY), str):
            return False
        own = Location(self.settings[BASE_KEY], self.settings.get("revision"))
        given = base.locations[0]
        path = local_path(own.name, beside)
        if path and path.resolve() in {folder.resolve() for folder in base.inputs}:
            return False
        if own.name == given.name and re.fullmatch("[0-9a-f]{40}", str(own.revision)):
            return given.revision not in (None, own.revision)
        if path and not given.revision:
            return True
        return bool(own.name) and model_name(own.name) != model_name(given.name)


def model_name(place: str) -> str:
    """What a Hub id has in common with its mirrors, its folders and its copies for QLoRA."""
    place = re.sub(r"/snapshots/\w+$", "", place.replace("\\", "/").rstrip("/").lower())
    return re.sub(r"(-unsloth)?-bnb-[48]bit$", "", re.split("/|--", place)[-1])
