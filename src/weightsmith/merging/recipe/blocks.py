"""The blocks of diffusion models, which each library names in its own way.

A recipe may use any of those names, whichever its models have, so that it means the same for a
pipeline, for a single file, and for adapters without their base.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from weightsmith.diagnostics.errors import InputError

_STEPS = 3  # the original UNet numbers two layers and a change of size for each of its levels

# What comes before a component's own names: in a pipeline, in a single file, and in kohya's files.
_DENOISER = re.compile(
    r"(unet|transformer)/|(model\.)?diffusion_model\.|unet\.|lora_(unet|transformer)_"
    r"|(?=(down|up|input|output|double|single|(single_)?transformer)_blocks\.|mid(dle)?_block\.)"
)
_TEXT_ENCODER = re.compile(
    r"text_encoder(_(?P<pipeline>\d))?/|lora_te(?P<kohya>\d)?_|cond_stage_model\.(transformer\.)?"
    r"|conditioner\.embedders\.(?P<original>\d)\.(transformer\.)?"
)
_NUMBERED = re.compile(
    r"(?P<kind>down|up|input|output|double|single|single_transformer|transformer)_blocks_"
    r"(?P<number>\d{1,4})_(?P<rest>.*)"
)
_MIDDLE = re.compile(r"mid(dle)?_block_(?P<rest>.*)")
_IN_LEVEL = re.compile(r"(?P<part>resnets|attentions|downsamplers|upsamplers)_(\d{1,4})_(.*)")
_MIDDLE_PARTS = {"0_": "resnets_0_", "1_": "attentions_0_", "2_": "resnets_1_"}
_NAMES_A_BLOCK = re.compile(r"lora_|_block|unet|text_encoder")
_LABEL = re.compile(r"BASE|CLIP|T5|M00|(IN|OUT|D|S)\d\d|IN|OUT")


def _labels(prefix: str, numbers: Iterable[int]) -> list[str]:
    return [f"{prefix}{number:02d}" for number in numbers]


def _unet_labels(inputs: Iterable[int], outputs: Iterable[int]) -> list[str]:
    return ["BASE", *_labels("IN", inputs), "M00", *_labels("OUT", outputs)]


# The lists of LoRA Block Weight, which are told apart by their lengths.
_LISTS = [
    _unet_labels([4, 5, 7, 8], range(6)),  # SDXL, the blocks with attention
    _unet_labels([1, 2, 4, 5, 7, 8], range(3, 12)),  # SD 1 and 2, the blocks with attention
    _unet_labels(range(9), range(9)),  # SDXL
    _unet_labels(range(12), range(12)),  # SD 1 and 2
    ["CLIP", "T5", "IN", *_labels("D", range(19)), *_labels("S", range(38)), "OUT"],  # FLUX.1
]


class DiffusionBlock(NamedTuple):
    """Where a tensor lies in a diffusion model."""

    stack: str  # down, mid, up, double or single, or "" for anything else
    number: int  # within that stack
    labels: tuple[str, ...]  # LoRA Block Weight's
    spellings: tuple[str, ...]  # of the tensor's name, with underscores for dots


def block_labels(count: int) -> list[str]:
    """What a list of so many block weights stands for."""
    for labels in _LISTS:
        if len(labels) == count:
            return labels
    raise InputError(
        f"`blocks` has {count} values. It takes 17 or 26 for Stable Diffusion 1 and 2, 12 or 20 "
        "for SDXL, and 61 for FLUX.1."
    )


def is_block_label(text: str | None) -> bool:
    return text is not None and _LABEL.fullmatch(text) is not None


def names_block_of(text: str, name: str) -> bool:
    """Whether a filter means this tensor by a label, or by another library's name for it."""
    if is_block_label(text):
        block = block_of(name)
        return block is not None and text in block.labels
    if not _NAMES_A_BLOCK.search(text) or (block := block_of(name)) is None:
        return False
    return any(_underscored(text) in spelling for spelling in block.spellings)


def block_positions(names: Iterable[str]) -> dict[str, float]:
    """Places along a gradient, which runs through a denoiser's blocks in the order of their use."""
    blocks = {name: block for name in names if (block := block_of(name)) and block.stack}
    depths = dict.fromkeys(["down", "mid", "up", "double", "single"], 0)
    for block in blocks.values():
        depths[block.stack] = max(depths[block.stack], block.number + 1)
    # A UNet is symmetric, which shows the levels that an adapter leaves out on one side.
    if levels := max(depths["down"], depths["up"]):
        depths |= {"down": levels, "mid": 1, "up": levels}
    starts, count = {}, 0
    for stack, depth in depths.items():
        starts[stack] = count
        count += depth
    if count == 1:
        return dict.fromkeys(blocks, 1.0)
    return {name: (starts[x.stack] + x.number) / (count - 1) for name, x in blocks.items()}


@lru_cache(maxsize=1 << 12)
def block_of(name: str) -> DiffusionBlock | None:
    """None for a tensor that is not of a denoiser or of its text encoders."""
    if match := _TEXT_ENCODER.match(name):
        number = int(match["pipeline"] or match["kohya"] or int(match["original"] or 0) + 1)
        return _of_text_encoder(number, _underscored(name[match.end() :]))
    if match := _DENOISER.match(name):
        return _of_denoiser(_underscored(name[match.end() :]))
    return None


def _underscored(name: str) -> str:
    return re.sub(r"[./]", "_", name)


def _of_text_encoder(number: int, rest: str) -> DiffusionBlock:
    prefixes = [f"lora_te{number}_", f"text_encoder_{number}_"]
    if number == 1:
        prefixes = ["lora_te_", "lora_te1_", "text_encoder_"]
    kind = "CLIP"
    if rest.startswith(("encoder_block_", "encoder_final_layer_norm", "shared_")):
        kind = "T5"
    elif rest.startswith(("encoder_layers_", "embeddings_")):  # transformers 5 drops the prefix
        rest = f"text_model_{rest}"
    return DiffusionBlock("", 0, ("BASE", kind), tuple(prefix + rest for prefix in prefixes))


def _of_denoiser(name: str) -> DiffusionBlock:
    stack, number, labels, other = "", 0, [], name
    if match := _MIDDLE.fullmatch(name):
        stack, labels, other = "mid", ["M00"], _other_middle(match["rest"])
    elif match := _NUMBERED.fullmatch(name):
        kind, number, rest = match["kind"], int(match["number"]), match["rest"]
        if kind in ("down", "up"):
            stack, (label, other) = kind, _as_original(kind, number, rest)
            labels = [label]
        elif kind in ("input", "output"):
            labels = _labels(kind.removesuffix("put").upper(), [number])
            stack, number, other = _as_diffusers(kind, number, rest)
        else:
            stack, other = {
                "double": ("double", "transformer"),
                "transformer": ("double", "double"),
                "single": ("single", "single_transformer"),
                "single_transformer": ("single", "single"),
            }[kind]
            labels, other = _labels(stack[0].upper(), [number]), f"{other}_blocks_{number}_{rest}"
    elif name.startswith("conv_in_"):
        labels, other = ["IN00"], name.replace("conv_in_", "input_blocks_0_0_")
    elif re.match(r"(img|txt|time|vector|guidance)_in_|(x|context)_embedder_|time_text_", name):
        labels = ["IN"]
    elif name.startswith(("final_layer_", "norm_out_", "proj_out_")):
        labels = ["OUT"]
    prefixes = "lora_unet_", "lora_transformer_"
    spellings = tuple(prefix + rest for prefix in prefixes for rest in (name, other))
    return DiffusionBlock(stack, number, tuple(labels), spellings)


def _other_middle(rest: str) -> str:
    for original, new in _MIDDLE_PARTS.items():
        if rest.startswith(original):
            return f"mid_block_{new}{rest.removeprefix(original)}"
        if rest.startswith(new):
            return f"middle_block_{original}{rest.removeprefix(new)}"
    return f"mid_block_{rest}"


def _as_original(kind: str, level: int, rest: str) -> tuple[str, str]:
    """The label and the original name of what diffusers keeps in a down or an up block."""
    match = _IN_LEVEL.fullmatch(rest)
    if match is None:
        return "", f"{kind}_blocks_{level}_{rest}"
    step = int(match[2])
    if match["part"].endswith("samplers"):
        step = _STEPS - 1
    number, part = _STEPS * level + step, int(match["part"] == "attentions")
    if kind == "down":
        return f"IN{number + 1:02d}", f"input_blocks_{number + 1}_{part}_{match[3]}"
    return f"OUT{number:02d}", f"output_blocks_{number}_{part}_{match[3]}"


def _as_diffusers(kind: str, number: int, rest: str) -> tuple[str, int, str]:
    """The stack, the level and diffusers' name of what an original UNet keeps in a block."""
    index, _, inner = rest.partition("_")
    stack = "up"
    if kind == "input":
        if number == 0:
            return "", 0, f"conv_in_{inner}"
        stack, number = "down", number - 1
    level, step = divmod(number, _STEPS)
    part = f"attentions_{step}"
    if inner.startswith(("op_", "conv_")):
        part = f"{stack}samplers_0"
    elif index == "0":
        part = f"resnets_{step}"
    return stack, level, f"{stack}_blocks_{level}_{part}_{inner}"
