"""`convert`, and the config and tokenizer that a base lends."""

import pytest
import torch
from safetensors.torch import load_file

import chatting
import tiny
import weightsmith as ws

IDS = torch.tensor([[3, 9, 4, 17]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chatting.base(tmp_path_factory.mktemp("base"), chatting.CHATML, num_hidden_layers=2)


def test_a_base_makes_a_bare_state_dict_a_whole_model(base, tmp_path):
    tuned = tiny.tuned(tiny.loaded(base), 1)
    torch.save({f"module.{k}": x for k, x in tuned.state_dict().items()}, tmp_path / "last.pt")
    done = tiny.command("convert", tmp_path / "last.pt", tmp_path / "out", "--base", base)
    assert done.returncode == 0, done.stderr
    assert torch.equal(tiny.loaded(tmp_path / "out")(IDS).logits, tuned(IDS).logits)
    assert (tmp_path / "out/chat_template.jinja").read_text() == chatting.CHATML


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"num_hidden_layers": 1}, "lacks"),
        ({"num_hidden_layers": 3}, "more layers"),
        ({"num_hidden_layers": 2, "vocab_size": 300}, "another shape"),
    ],
)
def test_a_base_of_another_size_is_refused(base, tmp_path, change, fault):
    other = tiny.llama(**{"vocab_size": 280} | change).state_dict()
    with pytest.raises(ws.InputError, match=f"does not describe.*{fault}"):
        ws.convert(other, tmp_path / "out", base=base)


def test_a_model_has_no_dialect(base, tmp_path):
    with pytest.raises(ws.InputError, match="Only an adapter"):
        ws.convert(base, tmp_path / "out", dialect="mlx")


def test_a_lent_config_ties_a_head_that_was_stored_twice(tmp_path):
    model = tiny.llama(tie_word_embeddings=True)
    base = tiny.saved(model, tmp_path / "base")
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    out = ws.convert(weights, tmp_path / "out", base=base)
    assert load_file(out / "model.safetensors").keys() == ws.load(base).keys()
