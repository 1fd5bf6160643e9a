import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from weightsmith import InputError
from weightsmith.config.documents import parse_documents, read_documents, write_documents
from weightsmith.config.sizes import format_size, parse_size

TEXT = "# größer, 合并\nmodels:\n  - model: a\n    weight: 1e-8\nt: .5\n"
DATA = {"models": [{"model": "a", "weight": 1e-8}], "t": 0.5}

words = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.just(" "), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=12,
)


def parsed(text):
    (document,) = parse_documents(text, "f.yml")
    return document


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_files_as_people_save_them(encoding, newline, space, tmp_path):
    path = tmp_path / "recipe.txt"
    path.write_bytes(TEXT.replace("\n", newline).replace(" ", space).encode(encoding))
    (document,) = read_documents(path)
    assert document.data == DATA
    assert document.where("models", 0, "weight") == f"{path}, line 4"


@given(st.dictionaries(words, values, min_size=1, max_size=4))
def test_what_is_written_reads_back(data):
    assert parsed(write_documents([data])).data == data


@given(st.text(" \n\t-:[]{},&*<!|>'\"#?%a1.", max_size=40))
def test_any_text_parses_or_is_refused(text):
    try:
        documents = parse_documents(text, "f.yml")
    except InputError as error:
        message = str(error)
    else:
        message = "f.yml" if all(d.where().startswith("f.yml, line") for d in documents) else ""
    assert message.startswith("f.yml")


def test_anchors_and_merge_keys_resolve_as_in_pyyaml():
    text = "a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {x: 0, <<: [*a, *b]}\nc2: {<<: *b}\nb: 5\n"
    document = parsed(text)
    assert document.data == yaml.safe_load(text)
    assert document.repeated == [("b",)]


BOMB = "l0: &l0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 8)}]\n" for n in range(12)
)
MERGE_BOMB = "l0: &l0 {a: 1}\n" + "".join(
    f"l{n + 1}: &l{n + 1} {{<<: [{', '.join([f'*l{n}'] * 8)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "aliases expanded"),
        (MERGE_BOMB, "aliases expanded"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 5000, "nested"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: The tag .* is not allowed"),
        ("a:\n\t- b", "line 2: .* not tabs"),
        ("```yaml\na: b\n```", "line 1: .* Markdown fence"),
        ('a: "C:\\models"', "line 1: .* single quotes"),
        ("a:\n  - b\n c: d", "line 3: This is not valid YAML"),
        ("a: *nowhere", "line 1: .*nowhere"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_yaml_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        parsed(text)


def test_another_encoding_is_named(tmp_path):
    (path := tmp_path / "r.yml").write_bytes("a: b\nc: größer".encode("cp1252"))
    with pytest.raises(InputError, match="line 2: This is not UTF-8"):
        read_documents(path)


@pytest.mark.parametrize(
    ("text", "count"),
    [("1GB", 10**9), (" 1.5 mb", 1_500_000), ("2GiB", 2**31), ("500M", 5 * 10**8), (4096, 4096)],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@given(st.integers(1, 10**15))
def test_a_shown_size_reads_back(count):
    text = format_size(count).replace("bytes", "").replace(",", "")
    assert parse_size(text) == pytest.approx(count, rel=0.006)
