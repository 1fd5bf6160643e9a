"""Language modelling: plain text, prompts, chats, and sequence to sequence."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import PositiveInt
from torch.nn import functional

from weightsmith.config.blocks import Names
from weightsmith.data import DATASETS
from weightsmith.data.collation import IGNORED
from weightsmith.data.splits import Phase, Splits, is_stream, sample_id
from weightsmith.errors import InputError
from weightsmith.models.family import Family
from weightsmith.tasks.chats import Stretch, messages_in, rendered
from weightsmith.tasks.columns import Columns, Key, field, text_in
from weightsmith.tasks.generation import decoded, written
from weightsmith.tasks.next_tokens import labelled, sees_ahead
from weightsmith.tasks.prompts import (
    ANSWER_NAMES,
    CHAT_NAMES,
    PROMPT_NAMES,
    causal_keys,
    prompt_keys,
)
from weightsmith.tasks.task import Loss, Observing, Task


class _Language(Task):
    """The loss is the mean over the labelled tokens. For a metric that reads texts, the model
    writes up to `max_new_tokens`, and its answer is cut at any of the texts in `until`."""

    data: Splits
    _inputs: Any
    _columns: Columns
    _input_keys: list[Key]
    _target_key: Key | None
    _score_names = ("loss", "perplexity")
    _metric_names = ("perplexity", "exact_match")

    def __init__(
        self,
        data: Annotated[Any, DATASETS],
        max_new_tokens: PositiveInt = 128,
        until: Names = (),
        **options: Any,
    ) -> None:
        super().__init__(data, **options)
        self._max_new_tokens = max_new_tokens
        self._until = (until,) if isinstance(until, str) else until

    def loss(self, output: Any, batch: Any) -> Loss:
        labels = batch["labels"].flatten()
        total = functional.cross_entropy(output.flatten(0, 1).float(), labels, reduction="sum")
        return total / (labels != IGNORED).sum().clamp(min=1)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": math.exp(min(means["loss"], 700))}

    def _observe(self, output: Any, batch: Any, observing: Observing) -> Mapping[str, Any]:
        labels = batch["labels"]
        sums = [
            functional.cross_entropy(logits.float(), own, reduction="sum")
            for logits, own in zip(output, labels, strict=True)  # a row at a time, for memory
        ]
        observed = {
            "surprise": torch.stack(sums).cpu().double(),
            "tokens": (labels != IGNORED).sum(1),
        }
        if "prediction" not in observing.wanted:
            return observed
        rows = zip(*(batch[key] for key in ("input_ids", "attention_mask", "labels")), strict=True)
        prompts, answers = zip(
            *(self._question(ids[mask > 0].tolist(), own.tolist()) for ids, mask, own in rows),
            strict=True,
        )
        texts = written(observing.model, self._inputs, prompts, self._max_new_tokens, self._until)
        # Decoded tokens would lack what the tokenizer does not know, and what was cut off.
        targets = batch.get("answer") or [decoded(self._inputs, tokens) for tokens in answers]
        return observed | {"prediction": texts, "target": targets}

    def _with_answer(self, prepared: dict[str, Any], sample: Any) -> dict[str, Any]:
        """With the target as it was written, if a metric reads it."""
        is_read = any("target" in metric.reads for metric in self._metrics)
        answer = self._answer(sample) if is_read else None
        return prepared if answer is None else prepared | {"answer": answer.strip()}

    def _answer(self, sample: Any) -> str | None:
        return None if self._target_key is None else text_in(sample, self._target_key)

    def _use(self) -> dict[str, Any]:
        return super()._use() | {"max_new_tokens": self._max_new_tokens, "until": self._until}

    def _question(self, ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """A prepared sample's prompt and answer."""
        return ids, [token for token in labels if token != IGNORED]

    def _attach(self, family: Family, device: torch.device) -> None:
        super()._attach(family, device)
        config = getattr(family.module, "config", None)
        is_pair = isinstance(self, SequenceToSequence)
        can_write = self._inputs.tokenizer is not None and hasattr(family.module, "generate")
        if not can_write or getattr(config, "is_encoder_decoder", False) != is_pair:
            kind = "seq2seq_lm" if is_pair else "causal_lm"
            raise InputError(f"This task needs a model of the type {kind}, with its tokenizer.")

    def _description(self) -> list[str]:
        targets = [] if self._target_key is None else [self._target_key]
        return super()._description() + self._columns.description(self._input_keys, targets)

    def _prompt(self, sample: Any, phase: Phase) -> str:
        """Its columns that are not empty, a blank line apart."""
        filled = [
            key for key in self._input_keys if not isinstance(sample, Mapping) or sample.get(key)
        ]
        texts = [text_in(sample, key) for key in filled or self._input_keys[:1]]
        return str(self._transformed("\n\n".join(texts), phase))


class CausalLanguageModelling(_Language):
    """Predict the next token, of a `text`, a `prompt` and its `completion`, or chat `messages`.
    With `mask_prompt`, only the completion or the assistant's turns count. `pack` joins plain
    texts and cuts them into full blocks; without it, a long one is cut off."""

    _kind = "causal_lm"

    def __init__(
        self,
        data: Annotated[Any, DATASETS],
        input: str | list[str] | None = None,
        target: str | None = None,
        mask_prompt: bool = True,
        pack: bool = False,
        separator: str = "\n",
        **options: Any,
    ) -> None:
        super().__init__(data, **options)
        self._columns = columns = Columns(self.data.first)
        self._input_keys, self._target_key = causal_keys(columns, input, target)
        first = self._input_keys[0]
        self._is_tokenised = first == "input_ids"
        is_list = isinstance(columns.sample[first], list) or first in CHAT_NAMES
        self._is_chat = is_list and not self._is_tokenised
        self._masks_prompt = mask_prompt
        self._packs = pack
        self._separator = separator
        if pack and (
            self._is_tokenised or self._is_chat or self._target_key or is_stream(self.data.first)
        ):
            raise InputError("`pack` is for plain texts in map-style data. Remove it.")
        has_answers = self._is_chat or self._is_tokenised or self._target_key
        for metric in () if has_answers and mask_prompt else self._metrics:
            if "prediction" in metric.reads:
                raise InputError(
                    f"{metric.name} compares answers, so it needs a `target` or chats, with "
                    "`mask_prompt`."
                )

    def prepare(self, sample: Any, phase: Phase) -> Any:
        if self._is_tokenised:
            tokens = torch.as_tensor(field(sample, "input_ids"))
            unpadded = torch.as_tensor(sample.get("attention_mask", [1] * len(tokens))).bool()
            ids = tokens[unpadded].tolist()
            labels = torch.as_tensor(sample.get("labels", tokens))[unpadded].tolist()
        else:
            ids, labels = self._labelled(sample, phase)
        ids, labels = ids[: self._inputs.max_tokens], labels[: self._inputs.max_tokens]
        if all(label == IGNORED for label in labels[1:]):
            raise InputError(
                f"It has nothing to predict within its first {len(ids)} tokens. If its prompt is "
                "that long, raise the model's `max_tokens`."
            )
        # Each position is labelled with the token that follows it.
        prepared = {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "labels": [*labels[1:], IGNORED],
        }
        return self._with_answer(prepared, sample)

    def forward(self, model: torch.nn.Module, batch: Any) -> Any:
        mask = batch["attention_mask"]
        return model(input_ids=batch["input_ids"], attention_mask=mask, use_cache=False).logits

    def _question(self, ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """Of a chat, the answer is the last turn."""
        end = start = max(place for place, token in enumerate(labels) if token != IGNORED)
        while start and labels[start - 1] != IGNORED:
            start -= 1
        return ids[: start + 1], labels[start : end + 1]

    def _messages(self, sample: Any) -> list[Any]:
        keys = filter(None, [*self._input_keys, self._target_key])
        return [message for key in keys for message in messages_in(field(sample, key))]

    def _answer(self, sample: Any) -> str | None:
        if not self._is_chat:
            return super()._answer(sample)
        turns = [x["content"] for x in self._messages(sample) if x["role"] == "assistant"]
        return str(turns[-1] or "") if turns else ""

    def _use(self) -> dict[str, Any]:
        """Answers that begin with white space were given no separator."""
        answer = None if self._is_chat else self._answer(self._columns.sample)
        return super()._use() | {"separator": self._separator * bool((answer or "")[:1].strip())}

    def _labelled(self, sample: Any, phase: Phase) -> tuple[list[int], list[int]]:
        tokenizer = self._inputs.tokenizer
        answers: Sequence[Stretch]
        if self._is_chat:
            text, answers = rendered(tokenizer, self._messages(sample))
        else:
            prompt = self._prompt(sample, phase)
            answer = text_in(sample, self._target_key) if self._target_key else ""
            if answer[:1].strip() and prompt[-1:].strip():
                prompt += self._separator
            text = prompt + answer
            answers = [(len(prompt) if self._target_key else 0, len(text))]
        return labelled(tokenizer, text, answers if self._masks_prompt else None, self._is_chat)

    def _attach(self, family: Family, device: torch.device) -> None:
        super()._attach(family, device)
        with torch.inference_mode(False), torch.enable_grad():
            cheats = sees_ahead(family.module, device)
        if cheats:
            raise InputError(
                "This model sees the tokens that it should predict, as an encoder such as BERT "
                "does. Use a decoder."
            )
        if self._is_chat and not self._inputs.tokenizer.chat_template:
            raise InputError(
                "The data holds chats, but the tokenizer has no chat template. Use the model's "
                "chat version, or name that version as the model's `tokenizer`."
            )
        if self._packs:
            self._packs = False
            splits = {phase: getattr(self.data, phase) for phase in Phase}
            packed: dict[str, Any] = {
                str(p): self._packed(x, p) for p, x in splits.items() if x is not None
            }
            self.data, self._is_tokenised = replace(self.data, **packed), True

    def _packed(self, dataset: Any, phase: Phase) -> list[Mapping[str, torch.Tensor]]:
        texts = []
        for index in range(len(dataset)):
            try:
                texts.append(
                    torch.tensor(self._labelled(dataset[index], phase)[0], dtype=torch.int32)
                )
            except InputError as error:
                raise InputError(f"Cannot load {sample_id(dataset, index)}: {error}") from error
        blocks = torch.cat(texts).split(self._inputs.max_tokens)
        return [{"input_ids": block} for block in blocks if len(block) > 1]


class SequenceToSequence(_Language):
    """Write a target text for an input text, with an encoder-decoder. `prefix` begins inputs."""

    _target_key: Key
    _kind = "seq2seq"

    def __init__(
        self,
        data: Annotated[Any, DATASETS],
        input: str | list[str] | None = None,
        target: str | None = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        super().__init__(data, **options)
        self._columns = columns = Columns(self.data.first)
        (self._target_key,) = columns.target(target, ANSWER_NAMES)
        self._input_keys = prompt_keys(columns, input, (*PROMPT_NAMES, "text"))
        self._prefix = prefix

    def prepare(self, sample: Any, phase: Phase) -> Any:
        source = self._inputs(self._prefix + self._prompt(sample, phase))
        target = self._inputs.tokenizer(
            text_target=text_in(sample, self._target_key),
            truncation=True,
            max_length=self._inputs.max_tokens,
        )
        prepared = {key: source[key] for key in ("input_ids", "attention_mask")}
        return self._with_answer(prepared | {"labels": target["input_ids"]}, sample)

    def forward(self, model: torch.nn.Module, batch: Any) -> Any:
        return model(**{k: v for k, v in batch.items() if k != "answer"}, use_cache=False).logits

    def _use(self) -> dict[str, Any]:
        return super()._use() | {"prefix": self._prefix}

    def tokens(self, batch: Any) -> int:
        return super().tokens(batch) + int(self.weight(batch))
