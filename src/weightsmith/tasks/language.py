"""What the tasks that write text have in common."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch.nn import functional

from weightsmith.config.blocks import Names
from weightsmith.data import DATASETS
from weightsmith.data.collation import IGNORED, to_device
from weightsmith.data.splits import Phase, Splits
from weightsmith.diagnostics.errors import InputError, NonFiniteError, listing
from weightsmith.models.family import Family
from weightsmith.tasks.arrow_rows import arrow_rows
from weightsmith.tasks.columns import Columns, Key
from weightsmith.tasks.examples import Example
from weightsmith.tasks.generation import decoded, without_reasoning, written
from weightsmith.tasks.internals import (
    Observing,
    TaskData,
    TaskScoring,
    scoring_of,
)
from weightsmith.tasks.metrics import SampleMetric
from weightsmith.tasks.multiple_choice import CHOSEN, LIKELIHOODS, ChoiceAccuracy, labels_of_choice
from weightsmith.tasks.prompts import (
    PromptLayout,
    chat_columns,
    value_in,
)
from weightsmith.tasks.references import (
    ACCEPTED,
    AnswerFormat,
    AnswerReader,
    ChoiceText,
    RowReference,
    as_shown,
    has_cells,
    holds_answers,
)
from weightsmith.tasks.shown_prompts import PROMPT, shown_chat
from weightsmith.tasks.task import Loss, Task


class LanguageTask(Task):
    """The loss is the mean over the labelled tokens. For a metric that reads texts, the model
    writes up to `max_new_tokens`, and its answer is cut at any of the texts in `until`.

    A row's answer may be a list of accepted texts, any other value, or one of the row's `choices`.
    `answer_format` says which, where that is not plain."""

    data: Splits
    _inputs: Any
    _columns: Columns
    _input_keys: list[Key]
    _target_key: Key | None
    _is_chat = False
    _only_asks = False  # its rows have no answers, and its metrics need none
    _is_calibrating = False  # a merge learns from its training data, which is then not scored
    _model_type: ClassVar[str]
    _score_names: tuple[str, ...] = ("loss", "perplexity")
    _metric_names: tuple[str, ...] = (
        *("perplexity", "exact_match", "normalized_match", "last_number_match"),
        *("token_f1", "rouge_l", "chrf", "choice_accuracy"),
    )
    _choices: Names = ()
    _answer_format: AnswerFormat | None = None
    _answer_reader = AnswerReader()

    def __init__(
        self,
        data: Annotated[Any, DATASETS],
        max_new_tokens: PositiveInt = 128,
        until: Names = (),
        choices: Names = (),
        answer_format: AnswerFormat | None = None,
        **options: Any,
    ) -> None:
        if choices and not options.get("metrics"):
            options["metrics"] = ["choice_accuracy"]
        super().__init__(data, **options)
        if not choices and (self._ranks_choices() or answer_format in ("index", "letter")):
            raise InputError(
                "Multiple choice needs the task's `choices`. Name there the column that lists each "
                "row's choices, or a column for each choice."
            )
        if choices or answer_format:
            self._choices, self._answer_format = choices, answer_format
        self._max_new_tokens = max_new_tokens
        self._until = (until,) if isinstance(until, str) else until

    def loss(self, output: Any, batch: Any) -> Loss:
        labels = batch["labels"].flatten()
        total = functional.cross_entropy(output.flatten(0, 1).float(), labels, reduction="sum")
        return total / (labels != IGNORED).sum().clamp(min=1)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": math.exp(min(means["loss"], 700))}

    def __task_data__(self) -> TaskData:
        return replace(
            super().__task_data__(),
            describe_columns=self._describe_columns,
            use_for_calibration=self._use_for_calibration,
        )

    def __task_scoring__(self) -> TaskScoring:
        return replace(
            super().__task_scoring__(),
            observe=self._observe_and_measure,
            needs_output=lambda wanted: "surprise" in wanted or "tokens" in wanted,
            write_ahead=self._write_ahead,
            prediction_settings=self._prediction_settings,
        )

    def _use_for_calibration(self) -> None:
        self._is_calibrating = True

    def _observe(self, output: Any, batch: Any, observing: Observing) -> Mapping[str, Any]:
        observed: dict[str, Any] = {}
        if output is not None:
            labels = batch["labels"]
            sums = [
                functional.cross_entropy(logits.float(), own, reduction="sum")
                for logits, own in zip(output, labels, strict=True)  # a row at a time, for memory
            ]
            observed["surprise"] = torch.stack(sums).cpu().double()
            observed["tokens"] = (labels != IGNORED).sum(1)
        if "prediction" not in observing.wanted:
            return observed
        prompts, answers = self._questions(batch)
        by_prompt = observing.answers or self._write_ahead([batch], observing, len(prompts))
        texts = [by_prompt[tuple(prompt)] for prompt in prompts]
        if self._is_chat:
            texts = [without_reasoning(text) for text in texts]
        # Decoded tokens would lack what the tokenizer does not know.
        targets = batch.get("answer") or [decoded(self._inputs, tokens) for tokens in answers]
        return observed | {"prediction": texts, "target": targets, PROMPT: self._shown(batch)}

    def _shown(self, batch: Any) -> list[str]:
        """Each sample's prompt, for people to read."""
        if "shown_prompt" in batch:
            return list(batch["shown_prompt"])
        return [decoded(self._inputs, prompt) for prompt in self._questions(batch)[0]]

    def _questions(self, batch: Any) -> tuple[tuple[list[int], ...], tuple[list[int], ...]]:
        """The tokens of each sample's prompt, and of its answer."""
        rows = zip(*(batch[key] for key in ("input_ids", "attention_mask", "labels")), strict=True)
        prompts, answers = zip(
            *(self._question(ids[mask > 0].tolist(), own.tolist()) for ids, mask, own in rows),
            strict=True,
        )
        if "prompt_ids" in batch:
            padded = zip(batch["prompt_ids"], batch["prompt_length"], strict=True)
            prompts = tuple(ids[:length].tolist() for ids, length in padded)
        return prompts, answers

    def _write_ahead(
        self, batches: Iterable[Any], observing: Observing, batch_size: int | None
    ) -> dict[tuple[int, ...], str]:
        if "prediction" not in observing.wanted:
            return {}
        prompts = sorted({tuple(x) for batch in batches for x in self._questions(batch)[0]})
        limits = self._max_new_tokens, self._until, batch_size
        texts = written(observing.model, self._inputs, prompts, *limits)
        return dict(zip(prompts, texts, strict=True))

    def _observe_and_measure(self, output: Any, batch: Any, observing: Observing) -> dict[str, Any]:
        """With what each metric that scores one sample at a time makes of them."""
        observed = dict(self._observe(output, batch, observing))
        metrics = [x for x in self._sample_metrics() if x.key in observing.wanted]
        if not metrics:
            return observed
        references = batch.get("reference")
        if references is None:
            if any(x.function.needs_row for x in metrics) or self._ranks_choices():
                raise InputError(
                    "The metrics need each sample's row, but the task's `prepare` or `collate` has "
                    "dropped it. Keep the `reference` that the built-in `prepare` gives."
                )
            references = [RowReference([]) for _ in observed["target"]]
        for number, reference in enumerate(references):
            if not reference.answers and not self._only_asks:  # its sample came as tokens
                reference.answers = [observed["target"][number]]
        observed[ACCEPTED] = np.fromiter(([*map(str, x.answers)] for x in references), object)
        if self._ranks_choices():
            device = batch["labels"].device
            observed[LIKELIHOODS] = self._likelihoods(references, observing.model, device)
            scorer = next(x.function for x in metrics if isinstance(x.function, ChoiceAccuracy))
            chosen = map(scorer.chosen, observed[LIKELIHOODS], references)
            observed |= {CHOSEN: list(chosen), PROMPT: self._shown(batch)}
        for metric in metrics:
            observed[metric.key] = metric.measures(observed[metric.function.given], references)
        return observed

    def _likelihoods(
        self, references: list[RowReference], model: torch.nn.Module, device: torch.device
    ) -> list[Any]:
        samples = [sample for each in references for sample in each.prepared_choices]
        size, surprises = len(references), []  # so many samples fit in memory at once
        forward = scoring_of(self).lean_forward or self.forward
        for start in range(0, len(samples), size):
            batch = to_device(self.collate(samples[start : start + size]), device)
            observed = self._observe(forward(model, batch), batch, Observing(model, ["surprise"]))
            surprises.append(observed["surprise"])
        likelihoods = -torch.cat(surprises)
        if likelihoods.isnan().any():
            raise NonFiniteError("The model gives NaNs, so it has no score.")
        return [x.tolist() for x in likelihoods.split([len(x.choices) for x in references])]

    def _sample_metrics(self) -> list[SampleMetric]:
        return [metric for metric in self._metrics if isinstance(metric, SampleMetric)]

    def _ranks_choices(self) -> bool:
        return any(isinstance(metric.function, ChoiceAccuracy) for metric in self._metrics)

    def _is_scored(self, phase: Phase) -> bool:
        return phase is not Phase.TRAIN and not self._is_calibrating

    def _reads(self, name: str) -> bool:
        return any(name in metric.reads for metric in self._metrics)

    def _answer_in(self, sample: Any) -> str:
        """The text in its target column, as it is learnt."""
        assert self._target_key is not None
        return self._answer_reader.accepted(sample, self._target_key)[0]

    def _with_reference(self, sample: Any, answer: str | None, phase: Phase) -> dict[str, Any]:
        """What metrics compare a sample's answer with. `answer` is as the model is to write it."""
        key, metrics = self._target_key, self._sample_metrics()
        if not self._is_scored(phase) or isinstance(value_in(sample, key), ChoiceText):
            return {}
        reference = RowReference([])
        if answer is not None:
            reference.answers = [answer]
            if key is not None and holds_answers(sample[key]):
                reference.answers = as_shown(self._answer_reader.accepted(sample, key), answer)
            self._check_reference(reference)
        if not metrics:
            return {}
        if any(metric.function.needs_row for metric in metrics):
            reference.row = sample
        if self._ranks_choices():
            self._add_choices(reference, sample, phase)
        return {"reference": reference}

    def _check_reference(self, reference: RowReference) -> None:
        for metric in self._metrics:
            if isinstance(metric, SampleMetric):
                metric.function.check(reference)
            elif "target" in metric.reads and len(set(reference.answers)) > 1:
                raise InputError(
                    f"It accepts several answers, but the metric {metric.name} takes one target "
                    "for each sample. Write the metric with `per_sample=True`, to get them all."
                )

    def _add_choices(self, reference: RowReference, sample: Any, phase: Phase) -> None:
        assert self._target_key is not None
        reference.choices = self._answer_reader.choices(sample)
        reference.right_choices = self._answer_reader.accepted(sample, self._target_key)
        for choice in reference.choices:
            prepared = self.prepare({**sample, self._target_key: ChoiceText(choice)}, phase)
            labels = labels_of_choice(prepared["labels"], self._inputs.stop_ids)
            reference.prepared_choices.append(
                {key: prepared[key] for key in ("input_ids", "attention_mask")} | {"labels": labels}
            )

    def _for_scoring(
        self, sample: Any, example: Example, answer: list[int], phase: Phase
    ) -> dict[str, Any]:
        """What a decoder's prepared sample holds only for the metrics."""
        extras = self._with_reference(sample, example.answer, phase)
        if self._reads("target") and example.answer is not None:
            extras["answer"] = example.answer
        if self._is_scored(phase) and self._reads("prediction"):
            self._check_room_for(answer)
            if example.prompt is not None:
                prompt = example.prompt()
                extras |= {"prompt_ids": prompt, "prompt_length": len(prompt)}
        has_answers = self._reads("prediction") or self._ranks_choices()
        if self._is_scored(phase) and has_answers and example.asked is not None:
            extras["shown_prompt"] = shown_chat(example.asked)
        return extras

    def _check_room_for(self, answer: list[int]) -> None:
        """An answer that the model may not finish could never be right."""
        ends = (place for place, token in enumerate(answer) if token in self._inputs.stop_ids)
        length = next(ends, len(answer))
        if length > self._max_new_tokens and self._reads("target"):
            raise InputError(
                f"Its answer has {length:,} tokens, but the model may write only "
                f"{self._max_new_tokens:,}. Raise the task's `max_new_tokens`."
            )

    def _prediction_settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self._max_new_tokens, "until": self._until}

    def _question(self, ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """A prepared sample's prompt and answer."""
        return ids, [token for token in labels if token != IGNORED]

    def _attach(self, family: Family, device: torch.device) -> None:
        super()._attach(family, device)
        config = getattr(family.module, "config", None)
        is_pair = self._model_type == "seq2seq_lm"
        can_write = self._inputs.tokenizer is not None and hasattr(family.module, "generate")
        if not can_write or getattr(config, "is_encoder_decoder", False) != is_pair:
            raise InputError(
                f"This task needs a model of the type {self._model_type}, with its tokenizer."
            )
        self._answer_reader = self._new_answer_reader()

    def _new_answer_reader(self) -> AnswerReader:
        if self._choices and self._target_key is None:
            raise InputError("`choices` needs a `target`: the column that names the right choice.")
        choice_keys = self._columns.named(self._choices)
        return AnswerReader(
            self._answer_format, choice_keys, has_cells(self.data), arrow_rows(self.data)
        )

    def _describe_columns(self) -> list[str]:
        inputs, targets = list(self._input_keys), []
        inputs += self._columns.named(self._choices)
        if self._is_chat:
            inputs += chat_columns(self._columns)
        if self._target_key is not None:
            targets.append(self._target_key)
        lines = self._columns.description([*dict.fromkeys(inputs)], targets)
        return lines + self._describe_answers()

    def _describe_answers(self) -> list[str]:
        """A list may be one answer or several, so the user is shown how it was read."""
        key, sample = self._target_key, self._columns.sample
        value = value_in(sample, key)
        if key is None or not holds_answers(value):
            return []
        try:
            accepted = self._new_answer_reader().accepted(sample, key)
        except InputError:  # the loader says which sample is at fault
            return []
        if isinstance(value, str) and accepted == [value]:
            return []
        return [f"The first sample accepts: {listing([f'{x!r:.40}' for x in accepted])}."]

    def _prompt(self, sample: Any, phase: Phase) -> str:
        return str(self._transformed(PromptLayout(self._input_keys).text(sample), phase))
