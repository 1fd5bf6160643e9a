"""Families of models that read text."""

from __future__ import annotations

import json
from enum import auto
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from weightsmith.config.blocks import Located
from weightsmith.config.choices import Choice
from weightsmith.errors import InputError
from weightsmith.models.family import Head, Inputs
from weightsmith.models.pretrained import (
    Pretrained,
    WeightType,
    fetched,
    fetched_classifier,
    fetched_model,
)

HEAD_FILE = "head.safetensors"
HEAD_FORMAT = 1
DEFAULT_MAX_TOKENS = 1024


class TextInputs(Inputs):
    def __init__(self, tokenizer: Any, config: Any, max_tokens: int | None = None) -> None:
        self.tokenizer = tokenizer
        positions = getattr(config, "max_position_embeddings", None) or 1 << 30
        if max_tokens and max_tokens > positions > 0:
            raise InputError(f"The model has {positions} positions. Lower `max_tokens` to that.")
        limits = tokenizer.model_max_length, positions, DEFAULT_MAX_TOKENS
        self.max_tokens: int = max_tokens or min(limit for limit in limits if limit > 0)
        candidates = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        self.pad_id: int = next(token for token in candidates if token is not None)

    def __call__(self, value: Any) -> Any:
        texts = value if isinstance(value, tuple) else (value,)
        if len(texts) > 2 or not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"The model reads one text or a pair, not {value!r:.60}. Name the column or the "
                "two columns as the task's `input`."
            )
        return dict(self.tokenizer(*texts, truncation=True, max_length=self.max_tokens))

    def save(self, folder: Path) -> None:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.no_truncation()  # the last call's setting would be saved as the tokenizer's
        self.tokenizer.save_pretrained(folder)


def text_inputs(
    model: Any, path: str, max_tokens: int | None, options: dict[str, Any] | None
) -> TextInputs:
    trust = {k: v for k, v in (options or {}).items() if k == "trust_remote_code"}
    tokenizer = fetched(transformers.AutoTokenizer, path, "the tokenizer", **trust)
    # With no files to read, transformers makes up a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{path} has no tokenizer. Save one there, or name it as `tokenizer`.")
    if len(tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
        raise InputError(
            f"The tokenizer of {path} has {len(tokenizer):,} tokens, but the model only {rows:,}. "
            "Name the model's own as `tokenizer`."
        )
    return TextInputs(tokenizer, model.config, max_tokens)


class Pooling(Choice):
    MEAN = auto()
    FIRST = auto()
    LAST = auto()


class PooledEncoder(nn.Module):
    def __init__(self, backbone: nn.Module, pooling: Pooling, outputs: int | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling
        self.head = nn.Linear(backbone.config.hidden_size, outputs) if outputs else nn.Identity()

    def forward(self, attention_mask: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        states = self.backbone(attention_mask=attention_mask, **inputs).last_hidden_state.float()
        lengths = attention_mask.sum(1)
        if self.pooling is Pooling.MEAN:
            return self.head((states * attention_mask[..., None]).sum(1) / lengths[:, None])
        places = lengths - 1 if self.pooling is Pooling.LAST else 0
        return self.head(states[torch.arange(len(states)), places])


class _Encoder(Pretrained):
    """The head has a file of its own, so that a merge takes the backbone alone."""

    @property
    def backbone(self) -> nn.Module:
        return self.module.backbone

    def head_parameters(self) -> list[nn.Parameter]:
        return list(self.module.head.parameters())

    def _save_whole(self, folder: Path) -> None:
        super()._save_whole(folder)
        if self.head:
            notes = {
                "format": HEAD_FORMAT,
                "labels": self.head.labels,
                "pooling": self.module.pooling,
            }
            metadata = {"format": "pt", "weightsmith": json.dumps(notes)}
            (folder / HEAD_FILE).write_bytes(save(self.module.head.state_dict(), metadata))

    def restore_head(self, file: Path) -> None:
        """Go on from a saved head, if it was made for the same labels."""
        try:
            with safe_open(file, "pt") as stored:
                notes = json.loads(stored.metadata()["weightsmith"])
                tensors = {name: stored.get_tensor(name) for name in ("weight", "bias")}
            labels, is_newer = notes["labels"], notes["format"] > HEAD_FORMAT
        except (SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged ({error}). Remove it for a new head.") from error
        if is_newer:
            raise InputError(f"{file} is in format {notes['format']}. Upgrade weightsmith for it.")
        own = self.head and (self.head.size, sorted(self.head.labels or ()))
        if own == (len(tensors["bias"]), sorted(labels or ())):
            self.module.head.load_state_dict(tensors)
            self.head = Head(len(tensors["bias"]), labels and tuple(labels))


def text_encoder(
    path: Located,
    pooling: Pooling = Pooling.MEAN,
    max_tokens: PositiveInt | None = None,
    tokenizer: Located | None = None,
    dtype: WeightType = WeightType.FLOAT32,
    options: dict[str, Any] | None = None,
    head: Head | None = None,
) -> Pretrained:
    """A transformers encoder, pooled over the tokens, with a linear head for the task."""
    backbone = fetched_model(transformers.AutoModel, path, dtype, options)
    if backbone.config.is_encoder_decoder:
        raise InputError(f"{path} has a decoder too. Use sequence_classifier or seq2seq_lm for it.")
    inputs = text_inputs(backbone, tokenizer or path, max_tokens, options)
    family = _Encoder(PooledEncoder(backbone, pooling, head.size if head else None), inputs, head)
    if Path(path, HEAD_FILE).is_file():
        family.restore_head(Path(path, HEAD_FILE))
    return family


def sequence_classifier(
    path: Located,
    max_tokens: PositiveInt | None = None,
    tokenizer: Located | None = None,
    dtype: WeightType = WeightType.FLOAT32,
    options: dict[str, Any] | None = None,
    head: Head | None = None,
) -> Pretrained:
    """A transformers encoder or decoder with its own head for classes or numbers."""
    kind = transformers.AutoModelForSequenceClassification
    model, head = fetched_classifier(kind, path, dtype, options, head)
    inputs = text_inputs(model, tokenizer or path, max_tokens, options)
    model.config.pad_token_id = inputs.pad_id  # a decoder finds its last token by it
    if inputs.tokenizer.pad_token_id is None:
        inputs.tokenizer.pad_token = inputs.tokenizer.convert_ids_to_tokens(inputs.pad_id)
    return Pretrained(model, inputs, head)


def causal_lm(
    path: Located,
    max_tokens: PositiveInt | None = None,
    tokenizer: Located | None = None,
    dtype: WeightType = WeightType.FLOAT32,
    options: dict[str, Any] | None = None,
) -> Pretrained:
    """A transformers model that predicts the next token."""
    model = fetched_model(transformers.AutoModelForCausalLM, path, dtype, options)
    return Pretrained(model, text_inputs(model, tokenizer or path, max_tokens, options))


def seq2seq_lm(
    path: Located,
    max_tokens: PositiveInt | None = None,
    tokenizer: Located | None = None,
    dtype: WeightType = WeightType.FLOAT32,
    options: dict[str, Any] | None = None,
) -> Pretrained:
    """A transformers encoder-decoder, such as T5."""
    model = fetched_model(transformers.AutoModelForSeq2SeqLM, path, dtype, options)
    return Pretrained(model, text_inputs(model, tokenizer or path, max_tokens, options))
