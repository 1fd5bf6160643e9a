"""Naming tensors, and writing the config, so that peft loads them as an adapter."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from weightsmith.runtime.fs.json_files import write_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapters.adapter import ADAPTER_CONFIG, BASE_KEY, Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange, stored_b
from weightsmith.weights.interop.adapters.dialects import parsed
from weightsmith.weights.interop.adapters.dialects.peft_settings import rank_settings
from weightsmith.weights.interop.adapters.diffusion_names import in_diffusers_names, split_component
from weightsmith.weights.interop.adapters.names import PREFIX, TASKS, conv1d_weights, live_names
from weightsmith.weights.interop.adapters.side_files import files_for_adapter
from weightsmith.weights.io.formats.components import is_of_diffusers, is_pipeline
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.signatures import BaseSignature, typed_name
from weightsmith.weights.tensor.lazy import LazyTensor
from weightsmith.weights.tensor.structure import View

_DENOISER = re.compile(r"unet|transformer(_2)?")
_NO_LAYER = re.compile(
    r".*((token|position|pos|class)_embedding|embedding_table|embed_tokens|attention_bias)\.weight"
)
_EXPERT_MATRICES = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"


def as_adapter(
    model: Checkpoint,
    base: Checkpoint,
    factors: Mapping[str, LoraChange],
    whole: Mapping[str, LazyTensor],
    tied: Collection[str],
    are_live: bool = False,
) -> Adapter:
    """`factors` and `whole` go by the model's tensor names. Those in `tied` must stay tied.

    `are_live` says that the names are those of the loaded model already.
    """
    live = {name: name for name in model} if are_live else live_names(model, model.config or {})
    owners = {name: live[name].rpartition(".")[0] for name in live}
    targets = {owners[name] for name in factors}
    tensors: dict[str, LazyTensor] = {}
    for name, lora in factors.items():
        a, b = lora.a, stored_b(lora)
        tensors |= {f"{owners[name]}.lora_A.weight": a, f"{owners[name]}.lora_B.weight": b}
    for name, tensor in whole.items():
        key = live[name]
        if owners[name] in targets:
            key = f"{owners[name]}.base_layer.{key.rpartition('.')[2]}"
        tensors[key] = View(tensor, tensor.shape)  # peft reads no aliases
    # peft copies a module in modules_to_save, which unties it and needs all of its tensors. Any
    # other tensor is loaded straight into the base.
    modules = {key[: dot.start()] for key in live.values() for dot in re.finditer(r"\.", key)}
    # peft takes a target that ends like an expert's matrix to mean the fused experts too.
    fused = {owners[name] for name in live if live[name].endswith("experts.down_proj")}
    of_experts = {f"{owner}.{matrix}" for owner in fused for matrix in _EXPERT_MATRICES}
    saved = {owners[name] for name in whole} - {module.rpartition(".")[0] for module in modules}
    saved -= {owners[name] for name in live if name not in whole or name in tied}
    saved -= {owners[name] for name in live if name.rpartition(".")[2].isdigit()}  # ParameterLists
    saved &= {owners[name] for name in live if not name.endswith("bias")}  # its weight is implied
    saved -= {ending for module in modules - saved for ending in _tails(module)}
    named, signature = base_settings(base)
    settings = {
        "peft_type": "LORA",
        **_task(model.config or {}),
        **named,
        **rank_settings({owners[name]: lora.rank for name, lora in factors.items()}, 1),
        "lora_dropout": 0.0,
        "target_modules": _endings(targets, modules | of_experts)
        or "|".join(map(re.escape, sorted(targets))),
        "modules_to_save": _endings(saved, modules) or None,
        "fan_in_fan_out": not conv1d_weights(model).isdisjoint(factors),
        "bias": "none",
        "inference_mode": True,
    }
    stored = replace(
        _stored(model, base),
        tensors={PREFIX + key: tensor for key, tensor in tensors.items()},
        files={**files_for_adapter(model, base, whole), ADAPTER_CONFIG: write_json(settings)},
        head=model.head,
    )
    return replace(parsed(stored), signature=signature)


def diffusion_modules(model: Checkpoint) -> dict[str, str]:
    """The module of each weight that an adapter may change, if it is a diffusion model."""
    alone = ""
    if is_of_diffusers(model.config):
        alone = "unet" if "UNet" in str(model.config) else "transformer"
    elif model.config:
        return {}
    modules = {}
    for name, weight in model.items():
        component, inner = split_component(name)
        component = component or alone
        is_in_text_layer = component.startswith("text_encoder") and re.search(r"\.\d+\.", inner)
        # A convolution with one input channel is a depthwise one.
        is_layer = weight.ndim == 2 or (weight.ndim == 4 and weight.shape[1] > 1)
        is_weight = name.endswith((".weight", ".in_proj_weight")) and not _NO_LAYER.fullmatch(name)
        if is_layer and is_weight and (_DENOISER.fullmatch(component) or is_in_text_layer):
            modules[name] = f"{component}/{inner[: -len('.weight')]}"
    return modules


def as_diffusion_adapter(
    model: Checkpoint, base: Checkpoint, factors: Mapping[str, LoraChange]
) -> Adapter:
    """It is in the dialect of the programs that run a model in this form."""
    modules = diffusion_modules(model)
    changes: dict[str, Change] = {}
    for name, lora in factors.items():
        own: dict[str, Change] = {modules[name]: lora}
        if modules[name].startswith("text_encoder"):  # no dialect has OpenCLIP's own names
            own = in_diffusers_names(own)
        changes |= own
    stored = _stored(model, base)
    metadata = dict(stored.metadata)
    if "modelspec.architecture" in metadata:
        metadata["modelspec.architecture"] += "/lora"
    dialect = "diffusers" if is_pipeline(model) else "kohya"
    return Adapter(changes, replace(stored, metadata=metadata), dialect=dialect)


def base_settings(base: Checkpoint) -> tuple[Json, BaseSignature]:
    """What an adapter's config says of its base, and the signature that goes with that."""
    name = revision = None
    if len(base.locations) == 1:
        name, revision = typed_name(base), base.locations[0].revision
    return {BASE_KEY: name, "revision": revision}, BaseSignature.of(base, name)


def _stored(model: Checkpoint, base: Checkpoint) -> Checkpoint:
    name = f"an adapter from {base.name} to {model.name}"
    return Checkpoint({}, name=name, inputs=model.inputs | base.inputs, metadata=model.metadata)


def _endings(chosen: set[str], modules: set[str]) -> list[str]:
    """The shortest endings that select just these modules, or none if that cannot be done."""
    others = {ending for module in modules - chosen for ending in _tails(module)}
    found = {
        next((end for end in _tails(module) if end not in others and not end.isdigit()), "")
        for module in chosen
    }
    if "" in found:
        return []
    return sorted(found)


def _tails(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _task(config: Json) -> Json:
    name = str(next(iter(config.get("architectures") or []), ""))
    task = next((task for task, ending in TASKS.items() if name.endswith(ending)), None)
    if name.endswith("LMHeadModel"):
        task = "CAUSAL_LM"
    mapping = None
    if name:
        mapping = {"base_model_class": name, "parent_library": "transformers"}
    return {"task_type": task, "auto_mapping": mapping}
