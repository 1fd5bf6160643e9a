"""Adapters that change what kind of model the base is: a task's head, or a resized vocabulary."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from weightsmith.diagnostics.errors import InputError, WeightsmithNote, listing, warn
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.names import TASK_HEAD, TASKS, find_names
from weightsmith.weights.io.formats.side_files import (
    Json,
    vocabulary_files,
    with_setting,
)
from weightsmith.weights.roles import is_head_weight, token_embedding
from weightsmith.weights.tensor.lazy import LazyTensor

_OLD_HEAD = re.compile(
    r"(language_model\.)?(lm_head|embed_out|cls|vocab_\w+|\w+_predictions|generator_lm_head"
    r"|predictions|final_logits_bias|(pre_)?classifier|score|qa_outputs|classification_head)(\..+)?"
)
# What a sequence classifier has between the backbone and the head that peft saves.
_BEFORE_CLASSIFIER = {
    "distilbert": "pre_classifier",
    **dict.fromkeys(["bert", "albert", "deberta", "deberta-v2"], "pooler"),
}


def with_task_head(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The base as the class that the adapter was trained on, if that has another head."""
    head = {name: x for name, x in adapter.whole.items() if TASK_HEAD.fullmatch(name)}
    old = str(next(iter((base.config or {}).get("architectures") or []), ""))
    new = _architecture(old, adapter)
    fits = all(name in base and base[name].shape == x.shape for name, x in head.items())
    if not head or base.config is None:
        return base
    if fits and new in ("", old):
        if "id2label" not in (adapter.stored.config or {}):
            return base
        config = dict(base.config)
        _set_labels(config, head, adapter.stored.config or {}, keep=True)
        return replace(base, config=config)
    if not new and not head.keys() <= base.keys():
        raise InputError(
            f"It holds a new head, {listing(head, 2)}, but does not tell for which class of "
            "model. Set task_type in its config, and architectures in the base's."
        )
    tensors, new = dict(base), new or old
    if new != old:
        pools = not re.search("Token|QuestionAnswering", new) and not any(
            name.startswith("classifier.dense.") for name in head
        )
        prefix = _missing_prefix(base, adapter)
        tensors = {
            prefix + name: tensor
            for name, tensor in base.items()
            if not _OLD_HEAD.fullmatch(name) and (pools or "pooler" not in name.split("."))
        }
        warn(f"{adapter.name} brings its own head, so the model becomes a {new}.", WeightsmithNote)
    tensors |= head
    needed = _BEFORE_CLASSIFIER.get(str(base.config.get("model_type")))
    known = [*tensors, *adapter.whole]
    if needed and new.endswith(TASKS["SEQ_CLS"]) and not any(needed in name for name in known):
        raise InputError(
            f"Its classifier was trained on a random {needed} that neither it nor the base holds. "
            f"Train it with {needed} in modules_to_save, or use the base as it was in training."
        )
    config = {**base.config, "architectures": [new]}
    _set_labels(config, head, adapter.stored.config or {}, keep=new == old)
    return replace(base, tensors=tensors, config=config)


def _architecture(old: str, adapter: Adapter) -> str:
    mapping = adapter.settings.get("auto_mapping")
    if isinstance(mapping, dict) and mapping.get("base_model_class"):
        return str(mapping["base_model_class"])
    family = re.sub(r"(For[A-Z]\w*|LMHeadModel|(Encoder)?Model)$", "", old)
    task = adapter.settings.get("task_type")
    if family and task in list(TASKS) and task != "CAUSAL_LM":
        return family + TASKS[task]
    return ""


def _missing_prefix(base: Checkpoint, adapter: Adapter) -> str:
    """What a bare backbone's names gain, such as `bert.`, when it is given a head."""
    found = find_names(adapter.tensor_names, base).items()
    prefixes = Counter(name.removesuffix(own) for name, own in found if name.endswith(own))
    return max(prefixes, key=lambda prefix: prefixes[prefix], default="")


def _set_labels(config: Json, head: dict[str, LazyTensor], own: Json, keep: bool) -> None:
    count = min((x.shape[0] for x in head.values() if x.ndim == 2), default=0)
    last = re.compile(r"(classifier|score|qa_outputs|\w+\.out_proj)\.weight")
    count = next((x.shape[0] for name, x in head.items() if last.fullmatch(name) and x.ndim), count)
    sources = [own]
    if keep:
        sources.append(config)
    for source in sources:
        if isinstance(labels := source.get("id2label"), dict) and len(labels) == count:
            break
    else:
        labels = {str(index): f"LABEL_{index}" for index in range(count)}
        config.pop("problem_type", None)
    config.pop("num_labels", None)
    config["id2label"] = labels
    config["label2id"] = {str(labels.get(str(index))): index for index in range(count)}
    config |= {key: own[key] for key in ("problem_type", "pad_token_id") if key in own}


def with_vocabulary(model: Checkpoint, base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Follow a saved embedding: its size goes in the config."""
    name, before = token_embedding(model), token_embedding(base)
    if name is None or before is None:
        return model
    size, old = model[name].shape[0], base[before].shape[0]
    for head in filter(is_head_weight, model):
        rows = model[head].shape[0]
        if rows != size and (size != old or head not in base or rows != base[head].shape[0]):
            raise InputError(
                f"It leaves {size} rows in {name} but {rows} in {head}. Save the adapter with "
                "save_embedding_layers=True, so that it holds both."
            )
    if size == old:
        return model
    # Rows that were added for padding need no tokenizer, but nothing tells them from new tokens.
    if vocabulary_files(base.files) and not vocabulary_files(adapter.stored.files):
        raise InputError(
            f"It resizes the vocabulary from {old} to {size} rows but has no tokenizer, and the "
            "base's may lack its tokens. Save the tokenizer that it was trained with in its folder."
        )
    return replace(model, config=with_setting(model.config, "vocab_size", size))
