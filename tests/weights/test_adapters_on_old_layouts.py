"""Adapters for layers that transformers splits or renames while it loads the base."""

import peft
import pytest
import torch

import causal_models
import tiny
import weightsmith as ws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def trained(class_name, folder, **settings):
    base = causal_models.build(class_name)
    path = tiny.saved(base, folder / "base")
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    wrapped = peft.get_peft_model(base, config)
    wrapped.save_pretrained(folder / "lora", save_embedding_layers=False)
    return f"{path}+{folder}/lora", wrapped.merge_and_unload()


@pytest.mark.parametrize(
    ("class_name", "targets"),
    [
        ("HrmTextForCausalLM", ["gate_proj", "q_proj", "v_proj"]),
        ("HrmTextForCausalLM", ["up_proj", "k_proj", "v_proj"]),
        ("LaraMiniForCausalLM", ["in_proj_qkv", "in_proj_b", "in_proj_a"]),
        ("DeepseekV4ForCausalLM", ["q_a_proj", "lm_head"]),
    ],
)
def test_they_give_the_weights_that_peft_merges(class_name, targets, tmp_path):
    both, expected = trained(class_name, tmp_path, target_modules=targets)
    ours = type(expected).from_pretrained(ws.load(both).save(tmp_path / "out", fsync=False))
    torch.testing.assert_close(ours.state_dict(), expected.state_dict())


def test_a_part_whose_place_is_not_certain_is_refused(tmp_path):
    both, _ = trained("HrmTextForCausalLM", tmp_path, target_modules=["q_proj"])
    with pytest.raises(ws.InputError, match=r"no place for .*q_proj"):
        ws.load(both)
