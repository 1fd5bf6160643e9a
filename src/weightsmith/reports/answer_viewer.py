"""What the report's script needs to show the answers, a page of prompts at a time."""

from __future__ import annotations

from collections import Counter

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from weightsmith.config.names import BASE, EXPERTS
from weightsmith.reports.standings import Standings

_MOST_SHOWN_AT_FIRST = 5  # more models than these do not fit in one line


class AnswerViewer:
    def __init__(self, run: Standings) -> None:
        self._prompts = run.results.answers
        self.tasks = Counter(each.task for each in self._prompts)
        self.metrics = {name: facts.answer_metric for name, facts in run.tasks.items()}
        # The best comes first, and so is the one that the page begins with.
        self.merges = [row.name for row in run.ranked + run.ensembles + run.exports]
        self.models = [EXPERTS, *self.merges, BASE]
        self.shows_all = len(self.models) <= _MOST_SHOWN_AT_FIRST
        self.can_lose = bool(self.merges) and any(EXPERTS in x.answers for x in self._prompts)

    def data(self) -> Markup:
        """As JSON in which no text can end the element that holds it."""
        data = {
            "tasks": list(self.tasks),
            "metrics": [self.metrics.get(task) for task in self.tasks],
            "merges": self.merges,
            "prompts": [each.model_dump() for each in self._prompts],
        }
        return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"))
