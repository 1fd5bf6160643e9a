"""What every model takes: weights to start from, and a LoRA adapter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from weightsmith.config.blocks import Block, Located, Names
from weightsmith.config.components import Component, SharedKeys
from weightsmith.errors import InputError, requiring
from weightsmith.models.family import Family, Head
from weightsmith.weights.loading import load


class Lora(Block):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = Field(default=None, description="By default twice the rank.")
    dropout: float = Field(default=0, ge=0, lt=1)
    targets: Names = Field(
        default=(), description="Ends of module names. By default every linear layer."
    )
    rslora: bool = False
    dora: bool = False
    merge: bool = Field(
        default=False, description="Save a language model whole, not as an adapter."
    )

    def apply(self, family: Family) -> None:
        with requiring():
            import peft

        head, backbone = family.head_parameters(), family.backbone
        output = getattr(backbone, "get_output_embeddings", lambda: None)()
        layers = {
            name: layer
            for name, layer in backbone.named_modules()
            if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
            if layer is not output and layer.weight not in set(head)
        }
        is_generative = hasattr(backbone, "generate") and family.head is None
        is_pair = is_generative and backbone.config.is_encoder_decoder
        for target in self.targets:
            if not any(f".{name}".endswith(f".{target}") for name, _ in backbone.named_modules()):
                ends = sorted({name.rpartition(".")[2] for name in layers})
                raise InputError(f"The LoRA target {target!r} is no module. Some are: {ends[:12]}.")
        config = peft.LoraConfig(
            task_type=("SEQ_2_SEQ_LM" if is_pair else "CAUSAL_LM") if is_generative else None,
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=list(self.targets or layers),
            fan_in_fan_out=any(not isinstance(layer, nn.Linear) for layer in layers.values()),
            use_rslora=self.rslora,
            use_dora=self.dora,
            revision=getattr(backbone, "hub_revision", None),
        )
        try:
            family.adapter = peft.get_peft_model(backbone, config, revision=config.revision)
        except ValueError as error:
            raise InputError(f"peft cannot add LoRA: {error!s:.300} Set its `targets`.") from error
        family.saves_adapter = is_generative and not self.merge
        for parameter in head:
            parameter.requires_grad_(True)


class ModelKeys(SharedKeys):
    start_from: Located | None = Field(
        default=None, description="Weights to load first: anything that `ws.load` takes."
    )
    lora: Lora | None = Field(
        default=None, description="Train a LoRA adapter, and the task's head."
    )

    def assemble(self, component: Component, given: Mapping[str, Any]) -> nn.Module:
        return self.family(component.call(**given), given.get("head")).module

    def family(self, model: Any, head: Head | None) -> Family:
        family = model if isinstance(model, Family) else _family_of(model, head)
        if self.start_from:
            load(str(self.start_from)).load_into(family.backbone)
        if self.lora:
            self.lora.apply(family)
            # Else the base that the adapter names would not be the one that it was trained on.
            family.saves_adapter &= not self.start_from
        return family


def build_family(component: Component, head: Head | None) -> Family:
    if component.is_live:
        return ModelKeys().family(component.entry, head)
    with component.blamed():
        family: Family = component.settings.family(component.call(head=head), head)
    return family


def _family_of(module: Any, head: Head | None) -> Family:
    if not isinstance(module, nn.Module):
        raise InputError(f"A model is an `nn.Module`, not a {type(module).__name__}.")
    if hasattr(module, "save_pretrained"):
        from weightsmith.models.live import live_family

        return live_family(module, head)
    return Family(module, head)
