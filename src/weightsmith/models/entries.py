"""What a pool holds under a name: weights from somewhere, and perhaps how to build for them."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from weightsmith.config.blocks import located
from weightsmith.errors import InputError, requiring
from weightsmith.merging.api import merge
from weightsmith.models.heads import Head, Headed
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.formats.side_files import Json
from weightsmith.weights.loading import load

_MODELSCOPE = "modelscope:"


@dataclass(frozen=True, eq=False)
class Entry:
    source: Any = None  # anything that `ws.load` takes; none where the block builds the weights
    block: Mapping[str, Any] = field(default_factory=dict)  # without a path

    @classmethod
    def of(cls, given: Any) -> Entry:
        if isinstance(given, str | os.PathLike):
            return cls(located(given))
        if isinstance(given, Checkpoint | nn.Module):
            return cls(given)
        if isinstance(given, Mapping) and given.keys() & {"type", "path"}:
            block = dict(given)
            return cls(cls.of(block.pop("path")).source if "path" in block else None, block)
        if (
            isinstance(given, Mapping)
            and given
            and all(hasattr(x, "shape") for x in given.values())
        ):
            return cls(load(given))
        raise InputError(
            f"A model is a path, a Hub id, a block with a `type` or a `path`, or a live module, "
            f"not {given!r:.60}."
        )

    @property
    def is_built(self) -> bool:
        """Whether its weights are known only once the model is built."""
        return self.source is None or "start_from" in self.block

    def weights(self) -> Checkpoint:
        source = self.source
        if isinstance(source, nn.Module):
            source = plain_module(source)
            source = source.backbone if isinstance(source, Headed) else source
        if isinstance(source, str) and source.lower().endswith((".yml", ".yaml")):
            checkpoint = merge(source)
        else:
            checkpoint = load(_fetched(str(source)) if isinstance(source, str) else source)
        if dtype := self.block.get("dtype"):
            rounded = checkpoint.to(dtype)
            return checkpoint if rounded.dtype is checkpoint.dtype else rounded
        return checkpoint


def plain_module(module: nn.Module) -> nn.Module:
    """The module, or if it holds peft's layers, a copy with those merged in."""
    if not any(hasattr(part, "peft_config") for part in module.modules()):
        return module
    if not hasattr(module, "merge_and_unload"):
        raise InputError("This model holds adapter layers. Give the PeftModel that wraps it.")
    merged = copy.deepcopy(module).merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged


def _fetched(name: str) -> str:
    if not name.startswith(_MODELSCOPE) or os.path.exists(name):
        return name
    with requiring():
        from modelscope import snapshot_download

    model, _, revision = name.removeprefix(_MODELSCOPE).partition("@")
    try:
        return str(snapshot_download(model, revision=revision or None))
    except Exception as error:
        raise InputError(
            f"Cannot fetch {model} from ModelScope: {' '.join(str(error).split()):.300} Check its "
            "name, and your access to it."
        ) from error


def stored_path(checkpoint: Checkpoint) -> str | None:
    """The one folder, file or Hub revision that holds just these weights."""
    if len(checkpoint.locations) != 1:
        return None
    name, revision, _ = checkpoint.locations[0]
    return f"{name}@{revision}" if revision else name


def write_for_loading(entry: Entry, checkpoint: Checkpoint, processor: Any, folder: Path) -> None:
    """Libraries build from folders, so a base that has none is given one."""
    live = entry.source.backbone if isinstance(entry.source, Headed) else entry.source
    if own := getattr(live, "pretrained_cfg", None):
        config = {"architecture": own["architecture"], "pretrained_cfg": own}
        checkpoint = replace(checkpoint, config=config)
    checkpoint.save(folder, fsync=False, allow_nonfinite=True)
    if processor is not None:
        processor.save_pretrained(folder)
    elif hasattr(live, "save_pretrained"):
        from weightsmith.models.live import save_inputs_of

        save_inputs_of(live, folder)


def usual_type(checkpoint: Checkpoint, head: Head | None) -> str | None:
    """The family that a model's files suggest."""
    config: Json = checkpoint.config or {}
    kind = "".join(config.get("architectures") or ())
    if "open_clip_config.json" in checkpoint.files:
        return "open_clip"
    if "model_type" not in config:
        return "timm" if "architecture" in config else None
    if head and head.is_dense:
        return "dense"
    if config["model_type"] in ("clip", "clip_vision_model"):
        return "clip_vision"
    if "num_channels" in config:
        return "image_classifier"
    writes = re.search("CausalLM|LMHeadModel|ConditionalGeneration", kind)
    if kind.endswith("ForSequenceClassification") or (writes and head):
        return "sequence_classifier"
    if writes:
        return "seq2seq_lm" if config.get("is_encoder_decoder") else "causal_lm"
    return "text_encoder"
