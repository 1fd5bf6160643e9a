"""A diffusion model has two sets of names: its authors', in single files, and diffusers'."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from weightsmith.diagnostics.errors import InputError
from weightsmith.weights.interop.adapters.changes import Change
from weightsmith.weights.tensor.lazy import Shape

DENOISERS = "", "unet", "transformer", "diffusion_model"
BLOCKS_PER_LEVEL = 3  # in every Stable Diffusion: two layers, and one that changes the resolution

_SINGLE_FILE = {
    "model.diffusion_model.": "unet",
    "diffusion_model.": "unet",
    "cond_stage_model.transformer.": "text_encoder",
    "cond_stage_model.model.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "conditioner.embedders.0.model.": "text_encoder_2",  # SDXL's refiner has only the second
    "conditioner.embedders.1.model.": "text_encoder_2",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_3",
}
_OF_A_UNET = re.compile(
    r"((down|up)_blocks|mid_block|conv_(in|out|norm_out)|(time|add)_embedding)(\.|$)"
)
_ORIGINAL = re.compile(r"(input|output|double|single|joint)_blocks|middle_block|final_layer")
_LEVEL = re.compile(r"(input|output)_blocks\.(\d{1,9})\.([012])\.(.+)")
_IN_RESNETS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_OUTSIDE_BLOCKS = {
    "input_blocks.0.0": "conv_in",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_ORIGINAL_IN_RESNETS = {new: old for old, new in _IN_RESNETS.items()}
_ORIGINAL_OUTSIDE_BLOCKS = {new: old for old, new in _OUTSIDE_BLOCKS.items()}
_IN_UNET_BLOCK = re.compile(
    r"(mid_block|(?P<way>down|up)_blocks\.(?P<level>\d{1,9}))"
    r"\.(?P<kind>resnets|attentions|(down|up)samplers)\.(?P<layer>\d{1,9})\.(?P<rest>.+)"
)
_IN_UP_BLOCK = re.compile(
    r"\bup_blocks\.(?P<level>\d{1,9})\.(?P<kind>resnets|attentions)\.(?P<layer>\d{1,9})\."
)
# Older UNets have one transformer block in each attention, one text encoder, and no sizes as input.
_ONLY_IN_SDXL = re.compile(
    r"(attentions\.\d+|_blocks\.\d+\.1|middle_block\.1)\.transformer_blocks\.1\."
    r"|^text_encoder_2/|\b(add_embedding|label_emb)\."
)
_OUTSIDE_FLUX_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
# For each kind of block: diffusers' name for it, and the layers that each of its own stands for.
_BLOCKS = {
    "double_blocks": (
        "transformer_blocks",
        {
            "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
            "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
        },
    ),
    "single_blocks": (
        "single_transformer_blocks",
        {
            "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
            "linear2": "proj_out",
            "modulation.lin": "norm.linear",
        },
    ),
    "transformer.resblocks": (  # OpenCLIP
        "text_model.encoder.layers",
        {
            "attn.in_proj": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attn.out_proj": "self_attn.out_proj",
            "mlp.c_fc": "mlp.fc1",
            "mlp.c_proj": "mlp.fc2",
            "ln_1": "layer_norm1",
            "ln_2": "layer_norm2",
        },
    ),
}
_BLOCK = re.compile(rf"({'|'.join(map(re.escape, _BLOCKS))})\.(\d+)\.(.+)")


def split_component(module: str) -> tuple[str, str]:
    """The component of a pipeline or a single file, if any, and the name within that."""
    for prefix, component in _SINGLE_FILE.items():
        if module.startswith(prefix):
            return component, module.removeprefix(prefix)
    component, _, inner = module.rpartition("/")
    return component, inner


def spelling(module: str) -> str:
    """What stays of a name when kohya has made underscores of its dots."""
    component, inner = split_component(module)
    inner = inner.replace(".", "_").removeprefix("text_model_")  # transformers 5 drops that
    if component in DENOISERS:
        return inner
    if inner.startswith("encoder_block_"):  # T5 is the third encoder to kohya, even in Flux
        component = "t5"
    return f"{component}/{inner}"


def module_key(module: str) -> str:
    """The same for one layer in every dialect, and under both sets of names."""
    component, inner = split_component(module)
    names = _diffusers_names(inner, BLOCKS_PER_LEVEL)
    return spelling(f"{component}/{names[0] if len(names) == 1 else inner}")


def blocks_per_level(names: Collection[str]) -> int:
    """As the tensors of a base tell it."""
    found = (re.search(r"\bup_blocks\.0\.resnets\.(\d{1,3})\.", name) for name in names)
    if layers := [int(match[1]) for match in found if match]:
        return max(layers) + 1
    found = (re.search(r"\binput_blocks\.([1-9]\d{0,2})\.0\.op\.", name) for name in names)
    return min((int(match[1]) for match in found if match), default=BLOCKS_PER_LEVEL)


def diffusers_layers(module: str, shape: Shape, per_level: int) -> dict[str, range]:
    """The layers that diffusers has for this one, and the outputs that each of them takes."""
    component, inner = split_component(module)
    names, rows = _diffusers_names(inner, per_level), shape[0]
    if len(names) == 1:
        return {f"{component}/{names[0]}": range(rows)}
    # Queries, keys and values have the model's width, and Flux's MLP has four times that.
    width = shape[-1]
    ends = [0, width, 2 * width, 3 * width, 7 * width][: len(names) + 1]
    if rows != ends[-1]:
        return {module: range(rows)}
    return {f"{component}/{name}": range(*ends[at : at + 2]) for at, name in enumerate(names)}


def split_change(module: str, change: Change, per_level: int) -> dict[str, Change]:
    """The change under diffusers' names."""
    layers = diffusers_layers(module, change.shape, per_level)
    if len(layers) == 1:
        return dict.fromkeys(layers, change)
    if change.magnitude_by_input:  # its lengths span all the layers
        return {module: change}
    return {name: change.outputs(rows) for name, rows in layers.items()}


def in_diffusers_names(
    changes: Mapping[str, Change], per_level: int = BLOCKS_PER_LEVEL
) -> dict[str, Change]:
    """The changes as a pipeline names them, each with its component."""
    renamed: dict[str, Change] = {}
    for module, whole in changes.items():
        for name, change in split_change(module, whole, per_level).items():
            component, inner = split_component(name)
            if not component and inner.startswith("text_model."):
                component = "text_encoder"
            elif component in DENOISERS:
                component = "unet" if _OF_A_UNET.match(inner) else "transformer"
            if (place := f"{component}/{inner}") in renamed:
                raise InputError(f"It changes {place} twice, under two names.")
            renamed[place] = change
    return renamed


def is_of_sdxl(names: Collection[str]) -> bool:
    """Whether these modules or tensors show a UNet to be SDXL's, and no older one."""
    return any(map(_ONLY_IN_SDXL.search, names))


def in_original_unet_names(
    changes: Mapping[str, Change], of_base: Collection[str]
) -> dict[str, Change] | None:
    """The changes, with a UNet's layers named as its authors name them.

    None if the UNet's layout is not certain, since those names count the blocks of all levels.
    """
    per_level = blocks_per_level(of_base)
    found = [match for name in [*changes, *of_base] if (match := _IN_UP_BLOCK.search(name))]
    if not of_base and max((int(match["layer"]) for match in found), default=0) != per_level - 1:
        return None
    with_attention = {int(match["level"]) for match in found if match["kind"] == "attentions"}
    renamed: dict[str, Change] = {}
    for module, change in changes.items():
        component, inner = split_component(module)
        if component in DENOISERS:
            original = _original_name(inner, per_level, with_attention)
            if _diffusers_names(original, per_level) != _diffusers_names(inner, per_level):
                return None
            module = f"unet/{original}"
        if module in renamed:
            raise InputError(f"It changes {module} twice, under two names.")
        renamed[module] = change
    return renamed


def _original_name(name: str, per_level: int, with_attention: Collection[int]) -> str:
    if name in _ORIGINAL_OUTSIDE_BLOCKS:
        return _ORIGINAL_OUTSIDE_BLOCKS[name]
    if not (match := _IN_UNET_BLOCK.fullmatch(name)):
        return name
    way, kind, layer, rest = match["way"], match["kind"], int(match["layer"]), match["rest"]
    part = int(kind == "attentions")
    if kind == "resnets":
        rest = _ORIGINAL_IN_RESNETS.get(rest, rest)
    if way is None:
        return f"middle_block.{2 * layer + part}.{rest}"
    level = int(match["level"])
    if kind == "downsamplers":
        layer, rest = per_level - 1, "op"
    elif kind == "upsamplers":
        # It follows its level's attention. Only the first level of SDXL's refiner has none.
        layer, part = per_level - 1, 2
        if level == 0 and with_attention and level not in with_attention:
            part = 1
    if way == "down":
        return f"input_blocks.{level * per_level + layer + 1}.{part}.{rest}"
    return f"output_blocks.{level * per_level + layer}.{part}.{rest}"


def has_diffusers_unet_name(module: str) -> bool:
    return _IN_UNET_BLOCK.fullmatch(split_component(module)[1]) is not None


def has_original_name(module: str) -> bool:
    return _ORIGINAL.match(split_component(module)[1]) is not None


def _diffusers_names(name: str, per_level: int) -> list[str]:
    if other := _OUTSIDE_BLOCKS.get(name) or _OUTSIDE_FLUX_BLOCKS.get(name):
        return [other]
    if match := _BLOCK.fullmatch(name):
        block, layers = _BLOCKS[match[1]]
        if match[3] in layers:
            return [f"{block}.{match[2]}.{layer}" for layer in layers[match[3]].split()]
    if match := re.fullmatch(r"middle_block\.([012])\.(.+)", name):
        part = ("resnets.0", "attentions.0", "resnets.1")[int(match[1])]
        return [f"mid_block.{part}.{_IN_RESNETS.get(match[2], match[2])}"]
    if match := _LEVEL.fullmatch(name):
        return [_in_level(match[1], int(match[2]), int(match[3]), match[4], per_level)]
    return [name]


def _in_level(side: str, block: int, part: int, rest: str, per_level: int) -> str:
    way = "up"
    if side == "input":
        way, block = "down", block - 1  # the first block is the input's convolution
    level, layer = divmod(block, per_level)
    if rest in ("op", "conv"):
        return f"{way}_blocks.{level}.{way}samplers.0.conv"
    if part == 0:
        return f"{way}_blocks.{level}.resnets.{layer}.{_IN_RESNETS.get(rest, rest)}"
    return f"{way}_blocks.{level}.attentions.{layer}.{rest}"
