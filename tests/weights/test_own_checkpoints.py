"""Damage to the checkpoints of `weightsmith train`."""

import hashlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import damaging
import tiny
import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.weights.io.sharded.own import FILES, MANIFEST, STATE, manifest_checksum

VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2**70, 1.5, float("nan"), "", "0", "x", "\0", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["tensor", "complex", "sparse", "dict"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module", params=[None, {"rank": 2, "alpha": 4}], ids=["whole", "lora"])
def sound(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    tiny.llama().save_pretrained(folder / "base")
    tiny.add_tokenizer(folder / "base")
    ws.train(
        model={"type": "causal_lm", "path": str(folder / "base"), "lora": request.param},
        task={"type": "causal_lm", "data": [{"text": "abcdef"}, {"text": "ghijkl"}] * 4},
        loaders={"train": {"batch_size": 2}},
        stop={"max_steps": 1},
        out=folder / "run",
        quiet=True,
    )
    return folder / "run/checkpoints/step-00000001"


@pytest.fixture
def checkpoint(sound, tmp_path):
    with FakeHub(tmp_path / "cache"):  # a damaged name of the base may pass for a Hub id
        yield shutil.copytree(sound, tmp_path / sound.name)


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_named(checkpoint, name):
    path = checkpoint / name
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(ws.InputError, match=name):
        ws.load(checkpoint)


def test_a_changed_value_or_setting_is_noticed(checkpoint):
    path = checkpoint / "state.safetensors"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ws.InputError, match=r"state\.safetensors is damaged"):
        ws.load(checkpoint)
    path = checkpoint / MANIFEST
    path.write_text(path.read_text().replace('"causal_lm"', '"seq2seq_lm"'))
    with pytest.raises(ws.InputError, match=r"manifest\.json is damaged"):
        ws.load(checkpoint)


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes_are_refused(checkpoint, name):
    path = checkpoint / name
    before = path.read_bytes()

    @settings(max_examples=10, derandomize=True, deadline=None)
    @given(damaging.edits)
    def check(edits):
        path.write_bytes(after := damaging.edited(before, edits))
        # White space in the manifest means nothing.
        assert damaging.is_refused(checkpoint) or after.split() == before.split()

    check()


def replace_within(holder, key, data):
    """Put another value at that key, or somewhere below it."""
    value = holder[key]
    if value and isinstance(value, dict | list) and data.draw(st.integers(0, 5)) < 5:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        replace_within(value, data.draw(st.sampled_from(keys)), data)
    else:
        holder[key] = data.draw(VALUES)


@pytest.mark.parametrize("name", [MANIFEST, STATE])
def test_nonsense_with_right_checksums_is_read_or_refused(sound, checkpoint, name):
    assert not damaging.is_refused(checkpoint)
    refusals = []

    @settings(max_examples=50, derandomize=True, deadline=None)
    @given(st.data())
    def check(data):
        manifest, state = (json.loads((sound / file).read_text()) for file in (MANIFEST, STATE))
        replace_within(manifest["config"] if name == MANIFEST else state, "model", data)
        (checkpoint / STATE).write_text(json.dumps(state))
        manifest["sha256"][STATE] = hashlib.sha256((checkpoint / STATE).read_bytes()).hexdigest()
        manifest["checksum"] = manifest_checksum(manifest)
        (checkpoint / MANIFEST).write_text(json.dumps(manifest))
        refusals.append(damaging.is_refused(checkpoint))

    check()
    # Without the run's settings, a whole model only lacks its config.
    assert any(refusals) or name == MANIFEST
