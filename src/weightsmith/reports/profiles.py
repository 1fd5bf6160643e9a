"""`ws.Profile`: where a run's time went, and what a change would gain."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from weightsmith.config.spec import explain
from weightsmith.errors import InputError
from weightsmith.profiling import verdict
from weightsmith.profiling.diagnosis import diagnose
from weightsmith.profiling.document import FORMAT, Document, Prediction
from weightsmith.profiling.prediction import Predictor
from weightsmith.text import harmless
from weightsmith.weights.files import LocalFile
from weightsmith.weights.formats.side_files import read_json

PROFILE_FILE = "profile.json"
_MOST_FAULTS = 5


class Profile(Document):
    """Its attributes are the keys of `profile.json`."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a run's folder, or its `profile.json`."""
        file = Path(path).expanduser()
        file = file / PROFILE_FILE if file.is_dir() else file
        data = read_json(LocalFile(file))
        if type(version := data.get("format")) is not int or version != FORMAT:
            is_newer = type(version) is int and version > FORMAT
            raise InputError(
                f"{file} has format {version!r:.20}, and this weightsmith reads format {FORMAT}. "
                + ("Upgrade weightsmith." if is_newer else "Name a profile that it wrote.")
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = [f"at {'.'.join(map(str, keys))}: {text}" for keys, text in explain(error)]
            advice = "Mend it, or profile the run again."
            raise InputError(*(f"{file}: {x} {advice}" for x in faults[:_MOST_FAULTS])) from error

    def predict(
        self, change: Mapping[str, Any] | None = None, /, *, loader: str | None = None, **keys: Any
    ) -> Prediction:
        """The step time after a change, such as `num_workers=4` or `{"log.every_steps": 100}`.

        A loader's settings are those of the training loader, unless another is named.
        """
        if (focus := self.focus) is None or not focus.steps:
            raise InputError("This profile has no steps, so no step time can be predicted.")
        return Predictor(self.processes, focus).predict({**(change or {}), **keys}, loader)

    def verdict(self) -> str:
        """The few lines that a run prints."""
        return "\n".join(map(harmless, verdict.verdict(self)))

    def __str__(self) -> str:
        return self._text(False, False, None)

    def __repr__(self) -> str:
        return f"<Profile. {harmless(verdict.headline(self))}>"

    @classmethod
    def _of(cls, records: Sequence[Mapping[str, Any]], **facts: Any) -> Self:
        return cls(**diagnose(records), **facts)

    def _text(self, color: bool, unicode: bool, samples: str | None) -> str:
        is_only_samples = (
            verdict.is_empty(self) and samples and not samples.startswith("No samples")
        )
        lines = [] if is_only_samples else verdict.summary(self, "█" if unicode else "")
        lines = [*map(harmless, [self.name] * bool(self.name) + lines)]
        if color and lines:
            lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
        return "\n".join([*lines, *(["", samples] if samples else [])]).lstrip("\n")
