"""A file or a subfolder of a Hub repository, wherever a model is named."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

import tiny
import weightsmith as ws
from fake_hub import FakeHub
from weightsmith.diagnostics.errors import InputError
from weightsmith.models.pretrained import fetched
from weightsmith.weights.io.hub_names import is_address, parse_address, split_hub_name
from weightsmith.weights.io.locations import Location

COMMIT = "a" * 40


def weights(value):
    return save({"fc.weight": np.full((2, 2), value, np.float32)})


def under(prefix, folder):
    return {f"{prefix}/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "cache") as hub:
        hub.add("owner/files", {"v1.safetensors": weights(1), "old/v 0.safetensors": weights(5)})
        yield hub


@pytest.mark.parametrize(
    ("text", "name", "revision"),
    [
        ("o/n/sub/dir@v1", "o/n/sub/dir", "v1"),
        ("o/n@refs/pr/3", "o/n", "refs/pr/3"),
        ("o/n@feature/x", "o/n", "feature/x"),
        ("o/n@v1/a.gguf", "o/n/a.gguf", "v1"),
        (f"o/n@{COMMIT}/unet", "o/n/unet", COMMIT),
        ("https://huggingface.co/o/n/", "o/n", None),
        ("https://huggingface.co/o/n@v1", "o/n", "v1"),
        ("huggingface.co/o/n/tree/main", "o/n", "main"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", "main"),
        ("https://hf.co/o/n/tree/refs%2Fpr%2F3/unet", "o/n/unet", "refs/pr/3"),
        ("https://huggingface.co/o/n/blob/refs/pr/3/a%20b.gguf", "o/n/a b.gguf", "refs/pr/3"),
        ("https://huggingface.co/o/n/resolve/main/a.gguf?download=true", "o/n/a.gguf", "main"),
        ("hf://o/n/a.gguf", "o/n/a.gguf", None),
        ("hf://models/o/n@v1/unet", "o/n/unet", "v1"),
        ("hf://o/n/unet@v1", "o/n/unet", "v1"),
    ],
)
def test_spellings(text, name, revision):
    assert Location(text, literal=False).parsed() == Location(name, revision)


@given(
    st.sampled_from(["", "hf://", "https://huggingface.co/", "https://"]),
    st.lists(st.sampled_from([*"/@?#%.a\n", "o/n", "/tree/", "refs/pr/", "%2F", "..", ".gguf"])),
)
def test_any_name_is_refused_or_stays_inside_a_repository(start, pieces):
    text = start + "".join(pieces)
    with suppress(InputError):
        place = split_hub_name(parse_address(text)[0] if is_address(text) else text)
        assert place is None or not {"", ".", ".."} & set("/".join(filter(None, place)).split("/"))


def test_a_file_is_read_alone_and_recorded_with_its_commit(hub, tmp_path):
    first = hub.repositories["owner/files"].refs["main"]
    files = {"v1.safetensors": weights(3), "v2.safetensors": weights(9), "config.json": b"{}"}
    second = hub.add("owner/files", files, "new")
    with pytest.raises(InputError, match=r"write owner/files/v1\.safetensors"):
        ws.load("owner/files@new")
    hub.downloads.clear()
    names = "owner/files/v1.safetensors@new", "hf://owner/files/old/v%200.safetensors"
    models = [{"model": name, "parameters": {"weight": 1}} for name in names]
    out = ws.merge({"merge_method": "linear", "models": models}).save(tmp_path / "out")
    assert (ws.load(out)["fc.weight"].numpy() == 4).all()
    assert sorted(hub.downloads) == ["old/v 0.safetensors", "v1.safetensors"]
    recipe, card = (out / "recipe.yml").read_text(), (out / "README.md").read_text()
    assert f"owner/files/v1.safetensors@{second}" in recipe
    assert f"owner/files/old/v 0.safetensors@{first}" in recipe
    assert "- owner/files\n" in card
    assert "`v1.safetensors` in [`owner/files`](https://huggingface.co/owner/files)" in card
    hub.go_offline()
    assert (ws.merge(out / "recipe.yml")["fc.weight"].numpy() == 4).all()
    with pytest.raises(InputError, match=r"v2\.safetensors is not in the Hugging Face cache"):
        ws.load("owner/files/v2.safetensors@new")
    with pytest.raises(InputError, match="several checkpoints"):  # though only one is cached
        ws.load("owner/files@new")


def test_subfolders_hold_models_and_adapters(hub, llamas, tmp_path):
    base = tiny.saved(tiny.loaded(llamas[0]), tmp_path / "base", max_shard_size="20KB")
    tuned = peft.get_peft_model(tiny.loaded(base), peft.LoraConfig(r=2, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    files = under("runs/base", base) | under("lora", tmp_path / "lora") | under("one", llamas[1])
    hub.add("owner/all", files)
    with pytest.raises(InputError, match="Name the subfolder that holds them, such as owner/all/"):
        ws.load("owner/all")
    expected = tuned.merge_and_unload().state_dict()
    for adapter in "owner/all/lora", "hf://owner/all/lora/adapter_model.safetensors":
        torch.testing.assert_close(ws.load(f"owner/all/runs/base+{adapter}").state_dict(), expected)
    assert not [name for name in hub.downloads if name.startswith("one/")]
    assert ws.load("owner/all/one/model.safetensors").config == ws.load(llamas[1]).config
    kind = transformers.AutoModelForCausalLM
    live = fetched(kind, "hf://owner/all/one", "the model", cache_dir=hub.cache)
    torch.testing.assert_close(live.state_dict(), tiny.loaded(llamas[1]).state_dict())
    with pytest.raises(InputError, match="only one shard"):
        ws.load("owner/all/" + next(name for name in files if "-00001-of-" in name))


def test_wrong_names_are_explained(hub, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no file or folder v2\.safetensors.*v1\.safetensors"):
        ws.load("owner/files/v2.safetensors")
    hub.requests.clear()
    monkeypatch.chdir(tmp_path)
    Path("runs/first").mkdir(parents=True)
    for name, message in [
        ("runs/first/modle", "There is no file or folder"),
        ("owner/files/../other", "There is no file or folder"),
        ("https://huggingface.co/datasets/o/n", "not the address of a model"),
        ("hf://datasets/o/n", "not the address of a model"),
    ]:
        with pytest.raises(InputError, match=message):
            ws.load(name)
    assert hub.requests == []


def test_another_site_is_refused_without_its_secrets():
    with pytest.raises(InputError, match=r"^https://example\.org/m\.gguf is not the address"):
        parse_address("https://ada:password@example.org/m.gguf?token=secret")
