"""What lies beside a model's tensors is carried, applied or refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors import safe_open
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_tensors

import tiny
import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.weights.loading import ModelLoader

TYPE, LICENCE = "modelspec.prediction_type", "modelspec.license"


@pytest.fixture
def single(tmp_path):
    def single(name, **metadata):
        path = tmp_path / f"{name}.safetensors"
        save_file({"w": np.ones((4, 4), "float32") + ord(name) / 1000}, path, metadata=metadata)
        return ws.load(path)

    return single


def metadata_in(folder):
    with safe_open(folder / "model.safetensors", "np") as file:
        return file.metadata()


each_way = pytest.mark.parametrize(
    "combine", [lambda a, b: a + b, lambda a, b: ws.merge("linear", [a, b])], ids=["sum", "merge"]
)


def test_metadata_is_saved_without_the_old_files_hashes(single, tmp_path):
    kept = {TYPE: "v", "ss_sd_model_hash": "of the base"}
    model = single("a", **kept, **{"modelspec.hash_sha256": "0x1", "sshs_model_hash": "2"})
    assert metadata_in(model.to("float16").save(tmp_path / "out")) == kept | {"format": "pt"}


@each_way
def test_a_result_has_the_metadata_of_all(single, tmp_path, combine):
    a = single("a", title="A", **{LICENCE: "MIT"})
    b = single("b", title="B", **{LICENCE: "CC-BY-NC-4.0", TYPE: "v"})
    expected = {"title": "A", "title.2": "B", LICENCE: "MIT AND CC-BY-NC-4.0", TYPE: "v"}
    assert metadata_in(combine(a, b).save(tmp_path / "out")) == expected | {"format": "pt"}


@each_way
def test_prediction_types_that_differ_are_refused(single, combine):
    with pytest.raises(ws.InputError, match="'v' and 'epsilon'"):
        combine(single("a", **{TYPE: "v"}), single("b", **{TYPE: "epsilon"}))


@pytest.fixture
def lora(llamas, tmp_path):
    model = peft.get_peft_model(tiny.loaded(llamas[0]), peft.LoraConfig(r=1))
    model.save_pretrained(tmp_path / "lora")
    for name in "optimizer.pt", "rng_state_3.pth", "training_args.bin", "scheduler.pt":
        torch.save({"state": torch.ones(1)}, tmp_path / "lora" / name)
    return tmp_path / "lora"


@pytest.mark.parametrize(
    ("file", "prefix"),
    [("non_lora_trainables.bin", "base_model.model."), ("mm_projector.bin", "")],
)
def test_trained_tensors_beside_an_adapter_are_applied(lora, file, prefix):
    trained = torch.rand(16)
    torch.save({f"{prefix}model.norm.weight": trained}, lora / file)
    assert torch.equal(ws.load(lora)["model.norm.weight"].torch(), trained)


@pytest.mark.parametrize("file", ["non_lora_state_dict.bin", "value_head.safetensors", "emb.PT"])
def test_tensors_with_no_place_are_refused_by_their_file(lora, file):
    save_tensors({"v_head.summary.weight": torch.ones(1, 16)}, lora / file)
    with pytest.raises(ws.InputError, match=file):
        ws.load(lora)


@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
def test_a_model_and_an_adapter_in_one_folder(llamas, lora):
    shutil.copytree(llamas[0], lora, dirs_exist_ok=True)
    with pytest.raises(ws.InputError, match="a whole model and an adapter"):
        ws.load(lora)
    for name in lora / "model.safetensors", f"{lora}+{lora}":  # its factors are still zero
        torch.testing.assert_close(ws.load(name).state_dict(), tiny.tensors_in(llamas[0]))


@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
def test_a_model_and_an_adapter_in_one_repository(llamas, lora, tmp_path):
    shutil.copytree(llamas[0], lora, dirs_exist_ok=True)
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/both", lora)
        loader = ModelLoader()
        for _ in "online", "offline":
            with pytest.raises(
                ws.InputError, match=r"model and an adapter.*owner/both\+owner/both"
            ):
                loader.load("owner/both")
            applied = loader.load("owner/both+owner/both")
            torch.testing.assert_close(applied.state_dict(), tiny.tensors_in(llamas[0]))
            hub.go_offline()
        with pytest.raises(ws.InputError, match="a whole model and an adapter"):
            ws.load("owner/both")


def test_a_tasks_head_stays_beside_its_model(llamas, lora, tmp_path):
    for folder in lora, shutil.copytree(llamas[1], tmp_path / "expert"):
        save_tensors({"weight": torch.rand(2, 16)}, folder / "head.safetensors")
        out = ws.load(folder).to("bfloat16").save(tmp_path / "out", overwrite=True)
        assert (out / "head.safetensors").read_bytes() == (folder / "head.safetensors").read_bytes()


def test_mistrals_own_files_follow_the_result(llamas, tmp_path):
    def native(name, **params):
        (folder := tmp_path / name).mkdir()
        shutil.copy(Path(llamas[0], "model.safetensors"), folder / "consolidated.safetensors")
        (folder / "params.json").write_text(json.dumps({"n_layers": 4, "vocab_size": 48, **params}))
        (folder / "tekken.json").write_text("{}")
        return str(folder)

    a = native("a", rope_theta=1e6)
    slices = [{"sources": [{"model": a, "layer_range": [0, 3]}]}]
    out = ws.merge({"merge_method": "passthrough", "slices": slices}).save(tmp_path / "out")
    expected = {"n_layers": 3, "vocab_size": 48, "rope_theta": 1e6}
    assert json.loads((out / "params.json").read_text()) == expected
    assert (out / "tekken.json").read_text() == "{}"
    with pytest.raises(ws.InputError, match="rope_theta"):
        ws.merge("linear", [a, native("b", rope_theta=1e4)])


@pytest.mark.parametrize("keeps_listing", [True, False])
def test_a_tokenizer_that_an_offline_cache_lacks_is_refused(
    llamas, tmp_path, monkeypatch, keeps_listing
):
    tiny.add_tokenizer(folder := shutil.copytree(llamas[0], tmp_path / "model"))
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/model", folder)
        ws.load("owner/model").state_dict()
        if not keeps_listing:  # as in a cache that transformers filled
            shutil.rmtree(tmp_path / "cache/models--owner--model/weightsmith")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        torch.testing.assert_close(ws.load("owner/model").state_dict(), tiny.tensors_in(folder))
        with pytest.raises(ws.InputError, match="is not in the Hugging Face cache"):
            ws.merge("passthrough", ["owner/model"]).save(tmp_path / "out")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        ws.load("owner/model").save(tmp_path / "online")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        out = ws.load("owner/model").save(tmp_path / "out")
    assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_a_whole_snapshot_without_a_tokenizer_is_saved_offline(llamas, tmp_path, monkeypatch):
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/model", Path(llamas[0]))
        snapshot_download("owner/model")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        out = ws.load("owner/model").save(tmp_path / "out")
    torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(llamas[0]))


@pytest.mark.parametrize("name", ["x.PT", "x.onnx", "x.npz"])
def test_the_name_of_a_file_is_refused(llamas, tmp_path, name):
    for save in ws.load(llamas[0]).save, lambda out: ws.ModelPool(llamas[0]).save("base", out):
        with pytest.raises(ws.InputError, match="saved as a folder"):
            save(tmp_path / name)
    assert not list(tmp_path.iterdir())
