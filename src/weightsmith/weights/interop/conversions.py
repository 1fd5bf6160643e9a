"""What transformers may turn a stored tensor into as it loads it, by a copy of its own table.

The table is generated, as importing transformers takes longer than many merges.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from weightsmith.weights.io.formats.side_files import Json

_TABLE = Path(__file__).with_name("conversions.json")
# These hold for any model: one with no config, or with code of its own, names its experts so too.
_ALWAYS = "legacy", "mixtral", "qwen2_moe", "jamba", "lfm2_moe"
_DEEPEST_SUBMODEL = 3  # parts of a name before it, as in `model.vision_tower.vision_model.`


class Rule(NamedTuple):
    kind: str  # rename, join, split, or other for one that changes the order of the elements
    sources: tuple[re.Pattern[str], ...]
    targets: tuple[str, ...]


class Conversion(NamedTuple):
    """What one stored tensor becomes."""

    names: tuple[str, ...]  # several if it is split
    place: tuple[int, ...] = ()  # if it is joined to others, its order among them


@cache
def _table() -> Json:
    table: Json = json.loads(_TABLE.read_bytes())
    return table


@cache
def _rules(key: str) -> tuple[Rule, ...]:
    return tuple(
        Rule(kind, tuple(map(re.compile, sources)), tuple(targets))
        for kind, sources, targets in _table()["rules"].get(key, ())
    )


def _model_types(config: Json) -> Iterator[str]:
    yield str(config.get("model_type"))
    for nested in config.values():
        if isinstance(nested, dict):
            yield from _model_types(nested)


def rules_for(configs: Iterable[Json]) -> list[tuple[Rule, ...]]:
    """A list of rules for each model and submodel that these configs may describe."""
    keys = []
    for config in configs:
        for kind in _model_types(config):
            keys += _table()["model_types"].get(kind, ())
    return list(dict.fromkeys(map(_rules, [*keys, *_ALWAYS])))


def conversions_of(name: str, rule_lists: Sequence[Sequence[Rule]]) -> set[Conversion]:
    """All that the name may become.

    A config does not say where each submodel's names begin, so every place is tried. The caller
    keeps only a conversion that leads to names which the other model really has.
    """
    names = {name}
    for rules in rule_lists:
        names |= {scope + _renamed(rest, rules) for x in names for scope, rest in _scopes(x)}
    found = {Conversion((new,)) for new in names - {name}}
    regroupings = {rule for rules in rule_lists for rule in rules if rule.kind != "rename"}
    for new in names:
        for scope, rest in _scopes(new):
            for rule in regroupings:
                if rule.kind != "other":
                    found.update(_regrouped(scope, rest, rule))
                elif any(source.search(rest) for source in rule.sources):
                    return set()
    return found


def renamed_by_own_rules(name: str, config: Json) -> str:
    """The name after the renamings of this model type alone, as peft applies them to its keys."""
    return _renamed(name, _rules(str(config.get("model_type"))))


def _scopes(name: str) -> Iterator[tuple[str, str]]:
    for depth in range(min(name.count("."), _DEEPEST_SUBMODEL) + 1):
        rest = name.split(".", depth)[-1]
        yield name.removesuffix(rest), rest


def _renamed(name: str, rules: Sequence[Rule]) -> str:
    for rule in rules:
        if rule.kind == "rename":
            for source in rule.sources:
                if match := source.search(name):
                    name = _replaced(match, rule.targets[0])
                    break
    return name


def _regrouped(scope: str, name: str, rule: Rule) -> Iterator[Conversion]:
    for position, source in enumerate(rule.sources):
        if match := source.search(name):
            names = tuple(scope + _replaced(match, target) for target in rule.targets)
            if rule.kind == "split":
                yield Conversion(names)
            else:
                yield Conversion(names, (int(match.groupdict().get("number", 0)), position))


def _replaced(match: re.Match[str], target: str) -> str:
    if match.re.groups:
        target = target.replace(r"\1", match[1] or "")
    return match.string[: match.start()] + target + match.string[match.end() :]
