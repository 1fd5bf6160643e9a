import re

import pytest
import torch

import weightsmith as ws
from weightsmith.weights.naming import match_names, natural_order

NAMES = ["embed.weight", "layers.1.mlp.weight", "layers.1.mlp.bias", "layers.10.mlp.weight"]
STATE = {name: torch.full((2,), float(number)) for number, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    ("patterns", "exclude", "kept"),
    [
        (["layers.1.*"], None, [1, 2]),
        (["*.bias", "embed.weight"], None, [0, 2]),
        ([], "*.bias", [0, 1, 3]),
        (["layers.*"], ["*.bias", re.compile("10")], [1]),
    ],
)
def test_select(patterns, exclude, kept):
    expected = [NAMES[number] for number in kept]
    assert list(ws.load(STATE).select(*patterns, exclude=exclude)) == expected
    plain = ws.arithmetic.select(STATE, *patterns, exclude=exclude)
    assert list(plain) == expected
    assert all(plain[name] is STATE[name] for name in plain)


@pytest.mark.parametrize(
    ("pattern", "replacement", "last"),
    [
        ("*", "module.*", "module.layers.10.mlp.weight"),
        ("layers.*.mlp.*", "h.*.*", "h.10.weight"),
        ("layers.*", r"a\1*", r"a\110.mlp.weight"),
        (re.compile(r"\.(\d+)\."), r"_\1.", "layers_10.mlp.weight"),
    ],
)
def test_rename(pattern, replacement, last):
    lazy = ws.load(STATE).rename(pattern, replacement).state_dict()
    for result in lazy, ws.arithmetic.rename(STATE, pattern, replacement):
        assert list(result)[3] == last
        assert result[last].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.select("mlp"), "covers the whole name"),
        (lambda c: c.select("embed.wieght"), "Did you mean 'embed.weight'"),
        (lambda c: c.select(["*"]), "A pattern is a string"),
        (lambda c: c.rename("layers.*.weight", "w"), "would both be named w"),
        (lambda c: c.rename("embed.*", "*.*"), "more stars"),
        (lambda c: c.rename(re.compile("embed"), r"\2"), "not valid"),
    ],
)
def test_mistaken_patterns(call, message):
    with pytest.raises(ws.InputError, match=message):
        call(ws.load(STATE))


def test_natural_order():
    assert sorted(["l.10", "l.2", "3", "l"], key=natural_order) == ["3", "l", "l.2", "l.10"]


@pytest.mark.parametrize("prefix", ["module.", "module._orig_mod.", "base_model.model.", "bert."])
def test_wrapped_names_match_both_ways(prefix):
    wrapped = [prefix + name for name in NAMES]
    assert match_names(wrapped, NAMES) == dict(zip(wrapped, NAMES, strict=True))
    assert match_names(NAMES, wrapped) == dict(zip(NAMES, wrapped, strict=True))


def test_ambiguous_names_are_not_matched():
    twins = [f"{who}.{name}" for who in ("student", "teacher") for name in NAMES]
    assert match_names(twins, NAMES) == {}
    assert match_names(["model.w", "module.w"], ["w"]) == {}


def test_old_spellings_match_only_in_norms():
    old, new = ["LayerNorm.gamma", "gate.beta"], ["LayerNorm.weight", "gate.bias"]
    assert match_names(old, new) == {"LayerNorm.gamma": "LayerNorm.weight"}
