"""The task for an encoder-decoder."""

from __future__ import annotations

from typing import Annotated, Any

import torch

from weightsmith.data import DATASETS
from weightsmith.data.remarks import NOTHING_TO_LEARN, TOO_LONG, LeftOutError, note_cut
from weightsmith.data.splits import Phase
from weightsmith.tasks.columns import Columns, Key
from weightsmith.tasks.language import LanguageTask
from weightsmith.tasks.prompts import ANSWER_NAMES, PROMPT_NAMES, prompt_keys


class SequenceToSequence(LanguageTask, built_in=True):
    """Write a target text for an input text, with an encoder-decoder. `prefix` begins inputs."""

    _target_key: Key
    _kind, _model_type = "seq2seq", "seq2seq_lm"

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
        self.data = self.data.used_as(texts=[*self._input_keys, self._target_key])
        self._prefix = prefix

    def prepare(self, sample: Any, phase: Phase) -> Any:
        source = self._inputs(self._prefix + self._prompt(sample, phase))
        answer = self._answer_in(sample)
        labels = self._inputs.tokenizer(text_target=answer, verbose=False)["input_ids"]
        if not labels:
            raise LeftOutError(NOTHING_TO_LEARN)
        if len(labels) > self._inputs.max_tokens:
            if self._is_scored(phase):
                raise LeftOutError(TOO_LONG)
            note_cut()
            labels = labels[: self._inputs.max_tokens]  # and so without its end token
        if self._is_scored(phase) and self._reads("prediction"):
            self._check_room_for(labels)
        prepared = {key: source[key] for key in ("input_ids", "attention_mask")}
        prepared["labels"] = labels
        if self._reads("target"):
            prepared["answer"] = answer.strip()
        return prepared | self._with_reference(sample, answer.strip(), phase)

    def forward(self, model: torch.nn.Module, batch: Any) -> Any:
        inputs = {k: v for k, v in batch.items() if k not in ("answer", "reference")}
        return model(**inputs, use_cache=False).logits

    def _prediction_settings(self) -> dict[str, Any]:
        return super()._prediction_settings() | {"prefix": self._prefix}

    def tokens(self, batch: Any) -> int:
        return super().tokens(batch) + int(self.weight(batch))
