"""One model's tensors in another's layout, where transformers loads both as the same model."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from weightsmith.weights.engine.steps import rounded
from weightsmith.weights.interop.conversions import Rule, conversions_of, rules_for
from weightsmith.weights.io.formats.side_files import Json
from weightsmith.weights.naming import core_name
from weightsmith.weights.tensor.dtypes import promote
from weightsmith.weights.tensor.lazy import LazyTensor, Shape
from weightsmith.weights.tensor.structure import Concatenated, View

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


class Link(NamedTuple):
    """Tensors of one model, and those of the other that hold the same elements in that order."""

    ours: Sequence[str]
    theirs: Mapping[str, Shape]


class _Names:
    """A model's names by their keys, which leave out wrappers and a prefix that only it has."""

    def __init__(self, names: Iterable[str], prefix: str) -> None:
        self.prefix = prefix
        self.by_key = {self.key(name): name for name in names}

    def key(self, name: str) -> str:
        return core_name(name).removeprefix(self.prefix)

    def without(self, other: _Names) -> _Names:
        return _Names((x for key, x in self.by_key.items() if key not in other.by_key), self.prefix)


def in_layout_of(
    tensors: Mapping[str, LazyTensor], shapes: Mapping[str, Shape], configs: Iterable[Json]
) -> dict[str, LazyTensor]:
    """The tensors, renamed, joined or split so that they are like those that `shapes` lists.

    `configs` are those of the two models. Wrappers and prefixes are left for `match_names`.
    """
    if tensors.keys() <= shapes.keys() or shapes.keys() <= tensors.keys():
        return dict(tensors)
    links = [link for link in _links(tensors, shapes, rules_for(configs)) if _fits(link, tensors)]
    links += [link for link in _in_further_layers(links, tensors, shapes) if _fits(link, tensors)]
    link_of = {name: link for link in links for name in link.ours}
    result: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        link = link_of.get(name)
        if link is None:
            result[name] = tensor
        elif name == link.ours[0]:
            result |= _rearranged([tensors[part] for part in link.ours], link.theirs)
    return result


def _links(
    tensors: Collection[str], shapes: Mapping[str, Shape], rules: Sequence[Sequence[Rule]]
) -> Iterator[Link]:
    """Either model may be the one with the old layout."""
    ours, theirs = _with_best_prefixes(tensors, shapes)
    ours, theirs = ours.without(theirs), theirs.without(ours)
    pairs = [*_pairs(ours, theirs, rules), *((b, a) for a, b in _pairs(theirs, ours, rules))]
    our_uses = Counter(name for names, _ in pairs for name in names)
    their_uses = Counter(name for _, names in pairs for name in names)
    for our_names, their_names in pairs:
        # A tensor that could be read in two ways is left alone, and so is refused later.
        if any(our_uses[x] > 1 for x in our_names) or any(their_uses[x] > 1 for x in their_names):
            continue
        if ours.prefix or theirs.prefix:
            yield Link(our_names, {ours.prefix + theirs.key(x): shapes[x] for x in their_names})
        else:
            yield Link(our_names, {name: shapes[name] for name in their_names})


def _with_best_prefixes(ours: Collection[str], theirs: Collection[str]) -> tuple[_Names, _Names]:
    """One of the two may hold the model under a name of its own, such as `vit.`."""
    plain = _Names(ours, ""), _Names(theirs, "")
    options = [plain]
    options += [(_Names(ours, root), plain[1]) for root in _roots(plain[0]) - _roots(plain[1])]
    options += [(plain[0], _Names(theirs, root)) for root in _roots(plain[1]) - _roots(plain[0])]
    return max(options, key=lambda pair: len(pair[0].by_key.keys() & pair[1].by_key.keys()))


def _roots(names: _Names) -> set[str]:
    """The first parts of its names, but for those of only a few tensors."""
    uses = Counter(key.partition(".")[0] for key in names.by_key)
    return {f"{root}." for root, count in uses.items() if count > len(names.by_key) / 10}


def _pairs(
    old: _Names, new: _Names, rules: Sequence[Sequence[Rule]]
) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Each group of old names, and the new names that it becomes."""
    if not new.by_key:
        return
    joined: dict[tuple[str, ...], set[tuple[tuple[int, ...], str]]] = {}
    alone = set()
    for name in old.by_key.values():
        for conversion in conversions_of(name, rules):
            keys = [new.key(x) for x in conversion.names]
            if all(key in new.by_key for key in keys):
                targets = tuple(new.by_key[key] for key in keys)
                if conversion.place:
                    joined.setdefault(targets, set()).add((conversion.place, name))
                else:
                    alone.add(((name,), targets))
    yield from sorted(alone)
    for targets, parts in joined.items():
        yield [name for _, name in sorted(parts)], targets


def _in_further_layers(
    links: Sequence[Link], tensors: Collection[str], shapes: Collection[str]
) -> Iterator[Link]:
    """Layers that the other model lacks are converted like those that it has."""
    examples = {_in_layer(link.ours[0], "#"): link for link in links}
    done = {name for link in links for name in link.ours}
    taken = {*tensors, *(name for link in links for name in link.theirs)}
    for name in tensors:
        number, example = _LAYER_NUMBER.search(name), examples.get(_in_layer(name, "#"))
        if name in done or name in shapes or not number or not example:
            continue
        ours = [_in_layer(part, number[0]) for part in example.ours]
        theirs = {_in_layer(part, number[0]): shape for part, shape in example.theirs.items()}
        if all(part in tensors for part in ours) and taken.isdisjoint(theirs):
            yield Link(ours, theirs)


def _in_layer(name: str, number: str) -> str:
    return _LAYER_NUMBER.sub(number, name, count=1)


def _fits(link: Link, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether both sides hold as many elements, in rows of one length."""
    ours, theirs = [tensors[name].shape for name in link.ours], list(link.theirs.values())
    if len(ours) == len(theirs) == 1 and len(ours[0]) == len(theirs[0]):
        return True  # a mere renaming, whose shapes are compared later like any others
    rows = {shape[-1] for shape in [*ours, *theirs] if len(shape) > 1}
    if all(len(shape) == 1 for shape in ours) or all(len(shape) == 1 for shape in theirs):
        rows = set()  # biases
    return len(rows) <= 1 and sum(map(math.prod, ours)) == sum(map(math.prod, theirs))


def _rearranged(parts: Sequence[LazyTensor], shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    whole, first = parts[0], next(iter(shapes))
    if len(parts) > 1:
        dtype = promote(part.dtype for part in parts)
        whole = Concatenated([rounded(part, dtype) for part in parts])
    elif len(shapes) == 1 and whole.ndim == len(shapes[first]):
        return {first: whole}
    result: dict[str, LazyTensor] = {}
    start = 0
    for name, shape in shapes.items():
        result[name] = View(whole, shape, start)
        start += math.prod(shape)
    return result
