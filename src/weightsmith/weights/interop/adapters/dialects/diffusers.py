"""diffusers' files: peft's names behind a component, with peft's settings in the header."""

from __future__ import annotations

import json
import re

from weightsmith.diagnostics.errors import InputError
from weightsmith.runtime.fs.json_files import read_json
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.interop.adapter_names import DIFFUSERS_WEIGHTS
from weightsmith.weights.interop.adapters.adapter import Adapter
from weightsmith.weights.interop.adapters.changes import Change, LoraChange
from weightsmith.weights.interop.adapters.dialects import limits, peft, peft_writing
from weightsmith.weights.interop.adapters.dialects.parts import Parts, by_module, change_from
from weightsmith.weights.interop.adapters.dialects.peft_settings import check_settings
from weightsmith.weights.interop.adapters.names import PREFIX
from weightsmith.weights.io.formats.side_files import Json

HEADER_KEY = "lora_adapter_metadata"

# ComfyUI's own files differ only in their prefix, `diffusion_model`.
_COMPONENT = re.compile(r"(unet|transformer(?:_2)?|text_encoder(?:_\d)?|diffusion_model)\.(.+)")
# Before it used peft, diffusers kept the factors in its attention processors.
_OLD_NAMES = [
    (r"(\.self_attn)\.to_(q|k|v|out)_lora\.(?=up|down)", r"\1.\2_proj.lora."),
    (r"(\.processor)?\.to_out_lora\.(?=up|down)", ".to_out.0.lora."),
    (r"(\.processor)?\.(\w+)_lora\.(?=up|down)", r".\2.lora."),
]


def recognises(stored: Checkpoint) -> bool:
    """Bare names of peft's are not enough: their scale was in a config that is gone."""
    if HEADER_KEY in stored.metadata or "pytorch_lora_weights." in (
        stored.weights_file or stored.name
    ):
        return True
    return any(_COMPONENT.fullmatch(key) or key.endswith(".alpha") for key in stored)


def read(stored: Checkpoint) -> Adapter:
    header = _header(stored)
    by_component: dict[str, Json] = {}
    changes: dict[str, Change] = {}
    for key, parts in by_module({_modern(key): x for key, x in stored.items()}).items():
        match = _COMPONENT.fullmatch(key)
        component, inner = match.groups() if match else ("", key)
        inner = inner.removeprefix(PREFIX)  # some scripts leave peft's own prefix in
        if component not in by_component:
            by_component[component] = _settings_of(component, header)
        module = f"{component}/{inner}".removeprefix("/")
        if module in changes:
            raise InputError(f"It changes {module} twice, under two names.")
        if settings := by_component[component]:
            changes[module] = peft.configured_change(inner, parts, settings)
        else:
            changes[module] = change_from(key, parts)
    return Adapter(changes, stored, dialect="diffusers")


def _header(stored: Checkpoint) -> Json:
    try:
        header: Json = read_json(stored.metadata.get(HEADER_KEY, "{}").encode(errors="replace"))
    except InputError as error:
        raise InputError(f"{HEADER_KEY} in its header is not a JSON object.") from error
    return header


def _modern(key: str) -> str:
    for old, new in _OLD_NAMES:
        key = re.sub(old, new, key)
    return key


def _settings_of(component: str, header: Json) -> Json:
    if component == "diffusion_model":  # diffusers renames it before it reads the header
        component = "transformer"
    prefix = f"{component}." if component else ""
    own = {key.removeprefix(prefix): x for key, x in header.items() if key.startswith(prefix)}
    # A model that saves its own adapter puts no component before the settings.
    own = own or {key: value for key, value in header.items() if "." not in key}
    if not own:
        return {}
    settings = {"peft_type": "LORA", **own}
    check_settings(settings)
    return settings


def write(adapter: Adapter) -> Checkpoint:
    """The scales are folded into the factors, since ComfyUI and old diffusers skip the header."""
    limits.only_changes(adapter)
    limits.no_implied_head(adapter)
    by_component: dict[str, dict[str, LoraChange]] = {}
    for module, change in adapter.changes.items():
        component, _, inner = module.partition("/")
        lora = limits.plain_loras({module: change})[module]
        by_component.setdefault(component, {})[inner] = lora.with_scale(1)
    tensors, header = Parts(), Json()
    for component, loras in by_component.items():
        if not _COMPONENT.fullmatch(f"{component}.weight"):
            raise InputError(f"It changes the {component}, which diffusers loads no adapter into.")
        factors, settings = peft_writing.factors_and_settings(limits.plain_loras(loras))
        # These names match with `text_model.` and without it, as transformers 5 has them.
        text = json.dumps(settings).replace('"text_model.', '"')
        header |= {f"{component}.{key}": value for key, value in json.loads(text).items()}
        tensors |= {f"{component}.{key}": tensor for key, tensor in factors.items()}
    return Checkpoint(
        tensors, metadata={HEADER_KEY: json.dumps(header)}, weights_file=DIFFUSERS_WEIGHTS
    )
