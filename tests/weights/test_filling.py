import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tiny
import weightsmith as ws

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MIXTRAL = {**tiny.LLAMA, "num_hidden_layers": 1, "num_local_experts": 3}
CLIP = {
    "text_config": {**SMALL, "vocab_size": 48},
    "vision_config": {**SMALL, "image_size": 8, "patch_size": 4},
}
WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    for _ in range(seed):
        model(torch.randn(4, 3))
    return model


def assert_same(model, expected):
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_on_either_side(wrap):
    source, model, other = network(1), network(2), network(3)
    ws.load(source).load_into(wrap(model))
    ws.load(wrap(source).state_dict()).load_into(other)
    assert_same(model, source)
    assert_same(other, source)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LlamaForCausalLM", {**tiny.LLAMA, "tie_word_embeddings": True}),
        ("MixtralForCausalLM", MIXTRAL),
        ("CLIPModel", CLIP),
    ],
)
def test_stored_models(kind, config, wrap, tmp_path):
    source, model = tiny.build(kind, **config), tiny.build(kind, 1, **config)
    parameters = list(map(id, model.parameters()))
    ws.load(tiny.saved(source, tmp_path)).load_into(wrap(model))
    assert_same(model, source)
    assert list(map(id, model.parameters())) == parameters


def test_one_tower_of_clip(tmp_path):
    source = tiny.build("CLIPModel", **CLIP)
    model = tiny.build("CLIPVisionModel", 1, **CLIP["vision_config"])
    ws.load(tiny.saved(source, tmp_path)).select("vision_model.*").load_into(model)
    assert_close(list(model.parameters()), list(source.vision_model.parameters()))


def test_fused_experts_are_filled_when_not_strict(tmp_path):
    source, model = (tiny.build("MixtralForCausalLM", seed, **MIXTRAL) for seed in (0, 1))
    stored = ws.load(tiny.saved(source, tmp_path))
    source.lm_head = copy.deepcopy(model.lm_head)
    stored.select(exclude="lm_head.*").load_into(model, strict=False)
    assert_same(model, source)


def test_a_live_mixtral_can_be_saved(tmp_path):
    model = tiny.build("MixtralForCausalLM", **MIXTRAL)
    assert_same(tiny.loaded(ws.load(model).save(tmp_path / "out")), model)


def test_the_base_of_a_model_with_adapters(llamas):
    model = peft.get_peft_model(tiny.llama(1), peft.LoraConfig())
    ws.load(llamas[0]).load_into(model, strict=False)
    assert_same(model.unload(), tiny.llama())


def test_types_and_layouts_are_kept():
    source, model = network(1), network(2).bfloat16()
    model[0].weight.data = model[0].weight.data.T
    ws.load(source).load_into(model)
    assert_same(model, source.bfloat16())


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.numpy()], ids=["torch", "numpy"])
def test_a_model_that_is_its_own_input(view):
    model = network(1)
    swapped = nn.Sequential(*(copy.deepcopy(model[n]) for n in (1, 0, 2)))
    state = nn.Sequential(model[1], model[0], model[2]).state_dict()
    (1 * ws.load({name: view(x) for name, x in state.items()})).load_into(model)
    assert_same(model, swapped)


def test_state_that_the_model_hands_out_as_a_copy():
    class Scaled(nn.Module):
        scale = 1.0

        def get_extra_state(self):
            return torch.tensor(self.scale)

        def set_extra_state(self, state):
            self.scale = float(state)

    assert (3 * ws.load(Scaled())).load_into(Scaled()).scale == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.bias": torch.ones(4)}, r"1.bias is \[4\] and \[3\]"),
        ({"1.bias": torch.ones(3, dtype=torch.int8)}, "1.bias is int8 and float32"),
        ({"more": torch.ones(1)}, "only the checkpoint has 1 tensor: more"),
    ],
)
def test_a_mismatch_leaves_the_model_alone(change, message):
    model = network(2)
    with pytest.raises(ws.InputError, match=message):
        ws.load(network(1).state_dict() | change).load_into(model)
    assert_same(model, network(2))


def test_a_part_needs_strict_off():
    source, model = network(1), network(2)
    part = ws.load(source).select("0.*")
    with pytest.raises(ws.InputError, match=r"only the model has 7 tensors.*strict=False"):
        part.load_into(model)
    part.load_into(model, strict=False)
    assert_same(model, nn.Sequential(source[0], *network(2)[1:]))
    with pytest.raises(ws.InputError, match="only the checkpoint has"):
        ws.load({"other": torch.ones(1)}).load_into(model, strict=False)


def test_differing_tensors_cannot_fill_a_tie(llamas):
    with pytest.raises(ws.InputError, match=r"ties lm_head\.weight"):
        ws.load(llamas[0]).load_into(tiny.llama(tie_word_embeddings=True))


def test_a_sparse_buffer_is_refused_before_any_change():
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    weight = model.weight.clone()
    with pytest.raises(ws.InputError, match="graph as a sparse"):
        (2 * ws.load(model)).load_into(model)
    assert_close(model.weight, weight)
