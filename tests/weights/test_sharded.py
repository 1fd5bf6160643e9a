"""Checkpoints that real ranks of torch.distributed wrote, against the model that they sharded."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import damaging
import sharding
import tiny
import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithWarning
from weightsmith.weights.io.sharded.joining import Chunk, joined
from weightsmith.weights.tensor.arrays import ArrayTensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RANK_FILE = "model_world_size_4_rank_{}.pt".format
SHARD = "shard-0000{}-model-00001-of-00001.safetensors".format


@pytest.fixture(scope="module")
def saved(made_once):
    def fill(folder):
        run = [sys.executable, sharding.__file__, folder]
        done = subprocess.run(run, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, done.stderr
        shutil.copy(folder / "whole/config.json", folder / "hugging-face")

    return made_once("sharded", fill)


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def edit_index(folder, change):
    index = pickle.loads((folder / ".metadata").read_bytes())
    change(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize(
    "name",
    [
        *("app", "titan", "trainer", "trainer/pytorch_model_fsdp_0", "uncoordinated", "tiles"),
        *("safetensors", "hugging-face", "sharded-tensors", "wrapped", "verl", "verl/actor"),
        *("rank-tiles", "rank-hybrid", "rank-nested", "rank-copies", "rank-strided"),
        "rank-sharded-tensors",
    ],
)
def test_the_shards_give_the_model_under_its_own_names(saved, name):
    assert_same(ws.load(saved / name).state_dict(), tiny.tensors_in(saved / "whole"))


@pytest.mark.parametrize(("name", "has_config"), [("verl", True), ("app", False)])
def test_converting_needs_no_torch_and_gives_the_same_logits(saved, tmp_path, name, has_config):
    script = (
        "import sys, weightsmith as ws; ws.convert(*sys.argv[1:3], base=sys.argv[3] or None); "
        "assert 'torch' not in sys.modules"
    )
    base = "" if has_config else saved / "whole"
    subprocess.run([sys.executable, "-c", script, saved / name, tmp_path / "out", base], check=True)
    model, report = type(sharding.llama()).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    ids = torch.arange(8)[None]
    assert not any(report.values())
    assert torch.equal(model(ids).logits, sharding.llama()(ids).logits)


def test_shards_are_inputs_of_a_merge(saved):
    whole, tuned = tiny.tensors_in(saved / "whole"), tiny.tuned(sharding.llama(), seed=1)
    merged = ws.merge("linear", [str(saved / "verl"), tuned]).state_dict()
    torch.testing.assert_close(
        merged, {n: (x + whole[n]) / 2 for n, x in tuned.state_dict().items()}
    )


def test_a_config_beside_the_trainers_subfolder_comes_along(saved, copied):
    folder = copied("trainer")
    shutil.copy(saved / "whole/config.json", folder)
    for named in folder, folder / "pytorch_model_fsdp_0":
        assert ws.load(named).config == tiny.config_in(saved / "whole")


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("app", "__2_0.distcp", "lacks __2_0.distcp"),
        ("app", ".metadata", "lacks the hidden file .metadata"),
        ("uncoordinated", "__3.metadata", "lacks __3.metadata"),
        ("rank-tiles", RANK_FILE(3), f"lacks {RANK_FILE(3)}"),
        ("rank-hybrid", RANK_FILE(0), f"lacks {RANK_FILE(0)}"),
        ("hugging-face", SHARD(2), "lacks the files of shard-00002"),
        ("hugging-face", SHARD(4), "leave a gap"),
    ],
)
def test_a_missing_file_is_named(copied, name, file, message):
    folder = copied(name)
    (folder / file).unlink()
    with pytest.raises(InputError, match=message):
        ws.load(folder)


def test_missing_last_shards_show_against_the_config(copied):
    folder = copied("hugging-face")
    for number in 3, 4:
        (folder / SHARD(number)).unlink()
    with pytest.raises(InputError, match="lack the files of shard-00003"):
        ws.load(folder)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tiles", "__1_0.distcp"),
        ("tiles", ".metadata"),
        ("safetensors", "__1_0.distcp"),
        ("hugging-face", SHARD(2)),
        ("rank-tiles", RANK_FILE(2)),
    ],
)
def test_a_cut_file_is_named(copied, name, file):
    path = copied(name) / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{file} is (cut short|damaged)"):
        ws.load(path.parent)


def test_a_gap_and_an_overlap_are_named(copied):
    folder, name = copied("tiles"), "model.lm_head.weight"

    def shift(index):
        chunk = index.state_dict_metadata[name].chunks[3]
        place = index.storage_data[dcp.metadata.MetadataIndex(name, chunk.offsets)]
        chunk.offsets = torch.Size([6, 3])
        index.storage_data[dcp.metadata.MetadataIndex(name, chunk.offsets)] = place

    edit_index(folder, shift)
    with pytest.raises(InputError, match=f"overlap: {name} in .*__1_0.distcp and .*__3_0.distcp"):
        ws.load(folder)
    edit_index(folder, lambda index: index.state_dict_metadata[name].chunks.pop())
    with pytest.raises(InputError, match=f"{name} in .*metadata leave a gap"):
        ws.load(folder)


def test_a_rank_that_was_copied_over_another_is_refused(copied):
    folder = copied("rank-tiles")
    shutil.copy(folder / RANK_FILE(0), folder / RANK_FILE(1))
    with pytest.raises(InputError, match="leave a gap"):
        ws.load(folder)


def test_plain_tensors_that_differ_between_ranks_are_refused(tmp_path):
    for rank in range(4):
        torch.save({"bn.running_mean": torch.full([2], rank)}, tmp_path / RANK_FILE(rank))
    assert ws.load(tmp_path)["bn.running_mean"].numpy().tolist() == [0, 0]
    for rank in range(4):
        torch.save({"fc.weight": torch.full([2], rank / 2)}, tmp_path / RANK_FILE(rank))
    with pytest.raises(InputError, match=r"rank_0\.pt and .*rank_1\.pt claim the same place"):
        ws.load(tmp_path)


def test_what_is_not_one_model_is_refused(saved, copied):
    with pytest.raises(InputError, match="no weights of a model, but only: optimizer"):
        ws.load(saved / "trainer/optimizer_0")
    with pytest.raises(InputError, match="name the folder of all the ranks"):
        ws.load(saved / "rank-tiles" / RANK_FILE(0))
    folder = copied("verl")
    shutil.copytree(folder / "actor", folder / "critic")
    with pytest.raises(InputError, match=r"several checkpoints: actor.* critic"):
        ws.load(folder)


W = torch.arange(6.0).reshape(2, 3)
OWN = {"model.embed_tokens.weight": W, "model.norm.weight": W[0].clone()}
ADAM = {"state": {"model.norm.weight": {"exp_avg": W, "step": torch.tensor(1.0)}}}


def prefixed(prefix, tensors):
    return {prefix + name: x for name, x in tensors.items()}


@pytest.mark.parametrize(
    "state",
    [
        OWN,
        {"model": OWN, "adam": ADAM, "step": torch.tensor(2), "rng_state": torch.get_rng_state()},
        {"policy": OWN, "optimizer_0": ADAM},
        {"state_dict": prefixed("model.", OWN)},
        prefixed("module._fsdp_wrapped_module.", OWN),
        {**prefixed("app.model.", OWN), "app.optim.state.model.norm.weight.exp_avg": W},
    ],
)
def test_wrappers_go_and_the_models_own_prefix_stays(tmp_path, state):
    dcp.save(state, checkpoint_id=tmp_path)
    assert_same(ws.load(tmp_path).state_dict(), OWN)


def test_other_weights_beside_the_model_are_mentioned(tmp_path):
    dcp.save({"model": OWN, "ema": {name: -x for name, x in OWN.items()}}, checkpoint_id=tmp_path)
    with pytest.warns(WeightsmithWarning, match="using 'model', and not 'ema'"):
        assert_same(ws.load(tmp_path).state_dict(), OWN)


@pytest.mark.parametrize(
    ("name", "message"), [("q.lora_A.weight", "their scale"), ("_flat_param", "flattened")]
)
def test_tensors_that_are_not_weights_are_refused(tmp_path, name, message):
    dcp.save({"model": {name: W}}, checkpoint_id=tmp_path)
    with pytest.raises(InputError, match=message):
        ws.load(tmp_path)


def test_a_head_that_differs_in_one_row_is_not_tied(tmp_path):
    embedding = torch.randn(512, 32)
    state = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding.clone()}
    state["lm_head.weight"][-1] += 1
    dcp.save({"model": state}, checkpoint_id=tmp_path)
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    assert_same(ws.load(tmp_path).state_dict(), state)


def test_a_tied_head_is_stored_once(tmp_path):
    model = tiny.llama(tie_word_embeddings=True).bfloat16()
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    model.config.save_pretrained(tmp_path)
    found = ws.load(tmp_path)
    assert found.ties == {"lm_head.weight": "model.embed_tokens.weight"}
    assert_same(found.state_dict(), model.state_dict())


def test_an_index_runs_no_code(copied, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = copied("tiles")
    edit_index(folder, lambda index: setattr(index, "storage_meta", Touching()))
    assert ws.load(folder)["lm_head.weight"].shape == (13, 6)
    assert not (tmp_path / "ran").exists()


@given(st.data())
def test_any_run_of_elements_is_read_from_any_tiling(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    tiles = [tuple(slice(0, length) for length in shape)]
    for _ in range(6):
        tile = tiles.pop(data.draw(st.integers(0, len(tiles) - 1)))
        axis = data.draw(st.integers(0, len(shape) - 1))
        cut = data.draw(st.integers(tile[axis].start, tile[axis].stop))
        halves = slice(tile[axis].start, cut), slice(cut, tile[axis].stop)
        tiles += [(*tile[:axis], half, *tile[axis + 1 :]) for half in halves]
    chunks = [Chunk(tuple(side.start for side in x), ArrayTensor(whole[x])) for x in tiles]
    start = data.draw(st.integers(0, whole.size - 1))
    out = np.empty(data.draw(st.integers(1, whole.size - start)), np.float32)
    joined("w", shape, chunks).open()(start, out)
    assert out.tolist() == list(range(start, start + len(out)))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tiles", ".metadata"),
        ("tiles", "__0_0.distcp"),
        ("hugging-face", SHARD(1)),
        ("rank-strided", RANK_FILE(1)),
        ("rank-sharded-tensors", RANK_FILE(1)),
    ],
)
def test_damaged_bytes_are_read_or_refused(copied, name, file):
    path = copied(name) / file
    sound, refusals = path.read_bytes(), []

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(damaging.edits)
    def check(edits):
        path.write_bytes(damaging.edited(sound, edits))
        refusals.append(damaging.is_refused(path.parent))

    check()
    assert any(refusals)
