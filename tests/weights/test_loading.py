import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import tiny
import weightsmith as ws
from fake_hub import FakeHub

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def model():
    return tiny.llama()


@pytest.fixture
def sharded(model, tmp_path):
    return Path(tiny.saved(model, tmp_path / "sharded", max_shard_size="12KB"))


def assert_holds(source, state):
    assert_close(ws.load(source).state_dict(), dict(state), rtol=0, atol=0)


def test_folders_and_files(model, llamas, sharded, tmp_path):
    weights = Path(llamas[0], "model.safetensors")
    for source in llamas[0], weights, sharded, sharded / INDEX, model:
        assert_holds(source, model.state_dict())
        assert ws.load(source).config["model_type"] == "llama"
    alone = shutil.copy(weights, sharded / "other.safetensors")
    assert_holds(alone, model.state_dict())
    assert ws.load(alone).config is None


def test_sharded_bin(model, tmp_path):
    state = model.state_dict()
    places = {name: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, name in enumerate(state)}
    for shard in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_holds(tmp_path, state)


def test_lightning_file_beside_trainer_state(model, tmp_path):
    extras = {"epoch": 3, "hyper_parameters": argparse.Namespace(rate=0.1)}
    torch.save({"state_dict": model.state_dict(), **extras}, tmp_path / "last.ckpt")
    torch.save({"step": torch.ones(1)}, tmp_path / "optimizer.pt")
    assert_holds(tmp_path, model.state_dict())


def test_hub_fetches_only_what_is_needed(model, llamas, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(llamas[0]).iterdir()}
    unwanted = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "README.md"], b"unwanted")
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/model", llamas[1])
        hub.add("owner/model", files | unwanted, revision="v1")
        out = ws.load("owner/model@v1").save(tmp_path / "out", fsync=False)
        assert sorted(hub.downloads) == sorted(files)
        assert_holds("owner/model", tiny.tensors_in(llamas[1]))
    assert_holds(out, model.state_dict())


def test_live_values_of_any_layout():
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"t": grid.T, "back": grid[:, ::-1], "big": grid.astype(">f4"), "one": np.int16(3)}
    for name, x in ws.load(arrays).items():
        np.testing.assert_array_equal(x.numpy(), arrays[name])
    cube = torch.from_numpy(grid).bfloat16()
    state = {"t": cube.permute(2, 0, 1), "row": cube[1], "wide": cube[0, 0].expand(5, 4)}
    assert_holds(state, state)
    assert ws.load(state).ties == {}


def test_an_index_left_over_from_an_earlier_save(llamas, sharded):
    for shard in sharded.glob("model-*"):
        shard.unlink()
    shutil.copy(Path(llamas[1], "model.safetensors"), sharded)
    assert_holds(sharded, tiny.tensors_in(llamas[1]))


def test_of_two_saves_that_differ_one_must_be_named(model, llamas, sharded):
    shutil.copy(Path(llamas[0], "model.safetensors"), sharded)
    assert_holds(sharded, model.state_dict())
    shutil.copy(Path(llamas[1], "model.safetensors"), sharded)
    with pytest.raises(ws.InputError, match=r"both model\.safetensors and shards"):
        ws.load(sharded)
    assert_holds(sharded / "model.safetensors", tiny.tensors_in(llamas[1]))
    assert_holds(sharded / INDEX, model.state_dict())


def test_a_config_that_names_its_weights(llamas, sharded, tmp_path):
    shutil.copy(Path(llamas[1], "model.safetensors"), sharded / "own.safetensors")
    config = tiny.config_in(sharded) | {"transformers_weights": "own.safetensors"}
    (sharded / "config.json").write_text(json.dumps(config))
    out = ws.load(sharded).save(tmp_path / "out", fsync=False)
    assert_close(tiny.loaded(out).state_dict(), tiny.loaded(sharded).state_dict())


def test_every_file_of_a_tokenizer_is_carried(sharded):
    names = {"target_vocab.json", "entity_vocab.json", "audio_tokenizer_config.json"}
    for name in *names, "trainer_state.json":
        (sharded / name).write_text("{}")
    assert set(ws.load(sharded).files) == {*names, "generation_config.json"}


def list_in_index(shard, name, place):
    index = json.loads((shard.parent / INDEX).read_text())
    index["weight_map"][name] = place
    (shard.parent / INDEX).write_text(json.dumps(index))


DAMAGE = {
    "is truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-1]),
    "which is missing": Path.unlink,
    "Git LFS pointer": lambda shard: shard.write_text("version https://git-lfs.github.com/spec"),
    "holds ghost, but it does not": lambda shard: list_in_index(shard, "ghost", shard.name),
    r"\.\./x, which is outside": lambda shard: list_in_index(shard, "ghost", "../x"),
    "outside the model's folder": lambda shard: list_in_index(shard, "ghost", str(shard)),
    "no index": lambda shard: (shard.parent / INDEX).unlink(),
    "lacks a weight_map": lambda shard: (shard.parent / INDEX).write_text("{}"),
    "config.json is not valid JSON": lambda shard: (shard.parent / "config.json").write_text("{"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_folders(sharded, message):
    DAMAGE[message](min(sharded.glob("model-*")))
    with pytest.raises(ws.InputError, match=message):
        ws.load(sharded)


def test_mistaken_sources(sharded, tmp_path):
    for source, message in [
        (min(sharded.glob("model-*")), "only one shard"),
        (tmp_path / "shardde", "Did you mean 'sharded'"),
        (tmp_path, "holds no weights"),
        ([1], "Cannot load a list"),
        ({"a": 1.0}, "a: It is a float"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, "a: .*complex128"),
        (torch.nn.Linear(2, 2, device="meta"), "weight: .*meta device"),
    ]:
        with pytest.raises(ws.InputError, match=message):
            ws.load(source)


def test_values_are_read_late_and_a_changed_file_is_noticed(tmp_path):
    save_file({"a": torch.ones(2)}, path := tmp_path / "a.safetensors")
    doubled = 2 * ws.load(path)
    save_file({"a": torch.ones(3)}, path)
    with pytest.raises(ws.InputError, match="changed since it was loaded"):
        doubled.state_dict()
