"""mlx-lm's folder: `adapters.safetensors` with transposed factors, and one scale in a config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import MLX_WEIGHTS
from weightsmith.weights.interop.adapters.adapter import ADAPTER_CONFIG, BASE_KEY, Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange
from weightsmith.weights.interop.adapters.dialects import limits
from weightsmith.weights.interop.adapters.dialects.parts import (
    Parts,
    check_floats,
    low_rank,
    with_magnitude,
)
from weightsmith.weights.interop.adapters.dialects.peft_experts import in_order
from weightsmith.weights.interop.adapters.factors import Transposed, stacked
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.roles import is_head_weight, is_token_embedding, ties_embeddings
from weightsmith.weights.tensor.structure import View

_PART = re.compile(r"(.+)\.(lora_a|lora_b|m)")
_KNOWN_PARAMETERS = {"rank", "scale", "dropout", "keys", "alpha"}  # it stores alpha, but uses scale
# mlx-lm skips a tensor whose name it does not know, so only names that it shares are written.
_IN_LAYER = re.compile(r"(?:language_model\.)?model\.layers\.\d+\.(.+)")
_OUTSIDE_LAYERS = re.compile(r"(language_model\.)?(model\.embed_tokens|lm_head)")
_EXPERT = re.compile(r"(.+)\.experts\.(\d{1,9})\.(\w+)")
_MIXTRAL = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def recognises(stored: Checkpoint, settings: Json) -> bool:
    has_factors = any(key.endswith((".lora_a", ".lora_b")) for key in stored)
    return has_factors or ("peft_type" not in settings and "fine_tune_type" in settings)


def read(stored: Checkpoint, settings: Json) -> Adapter:
    kind = settings.get("fine_tune_type", "dora" if settings.get("use_dora") else "lora")
    if kind not in ("lora", "dora", "full"):
        raise InputError(f"MLX's fine_tune_type is {kind!r:.40}, and not lora, dora or full.")
    if kind == "full":
        raise InputError(
            "It is a full fine-tune of MLX's, whose tensors may be laid out in MLX's own way. "
            "Make a model of it with mlx_lm.fuse, and use that."
        )
    scale, modules = _scale(settings), dict[str, Parts]()
    if unknown := [key for key in stored if not _PART.fullmatch(key)]:
        raise InputError(
            f"Tensors like {listing(unknown, 3)} are not implemented in MLX's adapters. Make a "
            "model of it with mlx_lm.fuse, and use that."
        )
    for key, tensor in stored.items():
        module, _, part = key.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    changes: dict[str, Change] = {}
    wanted = ["lora_a", "lora_b", "m"] if kind == "dora" else ["lora_a", "lora_b"]
    for module, parts in modules.items():
        if sorted(parts) != wanted:
            raise InputError(
                f"{module} has {listing(parts)}, but MLX's {kind} calls for {listing(wanted)}."
            )
        check_floats(module, parts.values())
        changes |= _changes(module, parts, scale)
    own = {BASE_KEY: settings.get("model"), "task_type": "CAUSAL_LM"}
    if any(change.is_embedding for change in changes.values()):
        own["ensure_weight_tying"] = True  # MLX adapts a tied head with its embedding
    return Adapter(changes, stored, own, "mlx")


def _scale(settings: Json) -> float:
    parameters = settings.get("lora_parameters")
    scale = parameters.get("scale") if isinstance(parameters, dict) else None
    if (
        not isinstance(parameters, dict)
        or not isinstance(scale, int | float)
        or not abs(scale) < 1e30
    ):
        raise InputError(
            f"It is an adapter of MLX's, and needs the {ADAPTER_CONFIG} that mlx-lm wrote beside "
            "it, with a finite scale in lora_parameters."
        )
    if unknown := [key for key in parameters if parameters[key] and key not in _KNOWN_PARAMETERS]:
        raise InputError(
            f"The option {listing(unknown)} of MLX's lora_parameters is not implemented."
        )
    return float(scale)


def _changes(module: str, parts: Parts, scale: float) -> Mapping[str, Change]:
    a, b = parts["lora_a"], parts["lora_b"]
    if b.ndim == 3 and "m" not in parts:
        count, outputs, rank = b.shape
        inputs = a.shape[-1]
        if a.size == count * rank * inputs and ".switch_mlp." in module:
            return {
                module.replace(".switch_mlp.", f".experts.{number}."): LoraChange(
                    View(a, (rank, inputs), number * rank * inputs),
                    View(b, (outputs, rank), number * outputs * rank),
                    scale=scale,
                )
                for number in range(count)
            }
    if a.ndim != 2 or b.ndim != 2:
        raise InputError(
            f"The factors of {module}, of shapes {list(a.shape)} and {list(b.shape)}, are not "
            "implemented. Make a model of it with mlx_lm.fuse, and use that."
        )
    is_embedding = is_token_embedding(f"{module}.weight")
    pair = low_rank(module, Transposed(a), Transposed(b))
    change: Change = replace(pair, scale=scale, is_embedding=is_embedding)
    if "m" in parts:  # an embedding has a length for each token
        change = with_magnitude(change, parts["m"], by_input=is_embedding)
    return {module: change}


def write(adapter: Adapter, base: Checkpoint | None) -> Checkpoint:
    limits.only_changes(adapter)
    loras, scale = limits.with_one_scale(limits.plain_loras(adapter.changes))
    rank = max(lora.rank for lora in loras.values())
    tensors, experts = Parts(), dict[str, dict[int, LoraChange]]()
    for module, lora in loras.items():
        module = module.replace("model.language_model.", "language_model.model.")
        _check(module, lora, adapter, base)
        lora = lora.as_embedding(is_token_embedding(f"{module}.weight")).padded(rank)
        if match := _EXPERT.fullmatch(module):
            name = f"{match[1]}.switch_mlp.{_MIXTRAL.get(match[3], match[3])}"
            experts.setdefault(name, {})[int(match[2])] = lora
            continue
        tensors |= {f"{module}.lora_a": Transposed(lora.a), f"{module}.lora_b": Transposed(lora.b)}
        if lora.magnitude is not None:
            if lora.magnitude_by_input != lora.is_embedding:
                raise limits.other_axis(module)
            tensors[f"{module}.m"] = lora.magnitude
    for name, by_number in experts.items():
        group = in_order(name, by_number)
        tensors[f"{name}.lora_a"] = stacked([x.a for x in group], (len(group), *group[0].a.shape))
        tensors[f"{name}.lora_b"] = stacked([x.b for x in group], (len(group), *group[0].b.shape))
    modules = [key.rpartition(".")[0] for key in tensors]
    keys = sorted({_IN_LAYER.sub(r"\1", module) for module in modules})
    config = {
        "model": adapter.settings.get(BASE_KEY),
        "fine_tune_type": "dora" if any(key.endswith(".m") for key in tensors) else "lora",
        "num_layers": -1,  # all; one that the file lacks starts as no change
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": 0.0, "keys": keys},
    }
    return Checkpoint(tensors, files={ADAPTER_CONFIG: write_json(config)}, weights_file=MLX_WEIGHTS)


def _check(module: str, lora: LoraChange, adapter: Adapter, base: Checkpoint | None) -> None:
    if not (_IN_LAYER.fullmatch(module) or _OUTSIDE_LAYERS.fullmatch(module)) or lora.a.ndim != 2:
        raise InputError(
            f"MLX's name for {module} is not known. Only language models whose layers are "
            "model.layers.N can be written for it."
        )
    if lora.bias is not None or (lora.magnitude is not None and _EXPERT.fullmatch(module)):
        raise InputError(f"MLX has no place for the bias or the DoRA scale of {module}.")
    is_head, is_embedding = (
        test(f"{module}.weight") for test in (is_head_weight, is_token_embedding)
    )
    follows = adapter.settings.get("ensure_weight_tying")
    if base is None and adapter.dialect != "mlx":
        if is_head or module.endswith(".mlp.gate") or (is_embedding and not follows):
            raise InputError(
                f"What MLX does with {module} depends on the base. Name it with --base."
            )
    elif base is not None and ties_embeddings(base.config):
        is_apart = is_head or (is_embedding and not follows)
        if is_apart:
            raise InputError(
                f"It changes {module} apart from the weight that the base ties to it, and MLX "
                "keeps the two as one."
            )
