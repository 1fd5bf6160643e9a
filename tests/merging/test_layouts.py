"""Models that transformers loads alike, though their files differ: old names, and text alone."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tiny
import weightsmith as ws
from tiny import LLAMA
from weightsmith.diagnostics.errors import WeightsmithNote, WeightsmithWarning

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

ROOT = Path(__file__).parents[2]
ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
ENCODER |= {"num_hidden_layers": 2}
VISION = {**ENCODER, "image_size": 8, "patch_size": 4}
WAV2VEC = {**ENCODER, "conv_dim": [8], "conv_stride": [2], "conv_kernel": [3], "vocab_size": 8}
WAV2VEC |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
EXPERTS = {**LLAMA, "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SIZES = {
    "ViTForImageClassification": VISION,
    "Dinov2Model": {**VISION, "use_swiglu_ffn": True},
    "Wav2Vec2ForCTC": WAV2VEC,
    "Qwen3MoeForCausalLM": EXPERTS,
    "LlavaForConditionalGeneration": {"text_config": LLAMA, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {
        "text_config": {**LLAMA, "head_dim": 4},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}
MULTIMODAL = ["LlavaForConditionalGeneration", "Gemma3ForConditionalGeneration"]


def build(class_name, **changes):
    return tiny.build(class_name, **copy.deepcopy(SIZES[class_name]) | changes)


def saved_old(model, folder):
    """transformers writes its old names itself, but for those of weight normalisation."""
    path = tiny.saved(model, folder / "old")
    tensors = {}
    for name, tensor in tiny.tensors_in(path).items():
        name = name.replace("parametrizations.weight.original0", "weight_g")
        tensors[name.replace("parametrizations.weight.original1", "weight_v")] = tensor.clone()
    save_file(tensors, Path(path, "model.safetensors"), {"format": "pt"})
    return path


def saved_new(model, folder):
    return tiny.saved(model, folder / "new", save_original_format=False)


def halfway(a, b):
    theirs = b.state_dict()
    return {name: (x + theirs[name]) / 2 for name, x in a.state_dict().items()}


def half_of(tuned, base, **keys):
    recipe = {"merge_method": "task_arithmetic", "base_model": base, "models": [tuned]}
    return ws.merge({**recipe, "parameters": {"weight": 0.5}, **keys})


@pytest.mark.parametrize(
    ("save_base", "save_tuned"), [(saved_old, saved_new), (saved_new, saved_old)]
)
@pytest.mark.parametrize("class_name", list(SIZES)[:-1])
def test_old_names_merge_with_new_ones(class_name, save_base, save_tuned, tmp_path):
    base = build(class_name)
    tuned = tiny.tuned(base, 1)
    base_path, tuned_path = save_base(base, tmp_path), save_tuned(tuned, tmp_path)
    assert tiny.tensors_in(base_path).keys() != tiny.tensors_in(tuned_path).keys()
    out = half_of(tuned_path, base_path).save(tmp_path / "out")
    assert tiny.tensors_in(out).keys() == tiny.tensors_in(base_path).keys()
    torch.testing.assert_close(tiny.loaded(out).state_dict(), halfway(base, tuned))


def test_old_names_are_found_behind_a_prefix(tmp_path):
    tuned = build("ViTForImageClassification")
    base = tiny.tuned(tuned, 1).vit
    merged = half_of(saved_new(tuned, tmp_path), saved_old(base, tmp_path))
    found = tiny.loaded(merged.save(tmp_path / "out"))
    torch.testing.assert_close(found.vit.state_dict(), halfway(base, tuned.vit))


@pytest.mark.parametrize(
    ("save_first", "save_second"), [(saved_old, saved_new), (saved_new, saved_old)]
)
def test_layers_that_the_first_model_lacks_get_its_layout(save_first, save_second, tmp_path):
    shallow, deep = (build("Qwen3MoeForCausalLM", num_hidden_layers=n) for n in (2, 4))
    parts = (save_first(shallow, tmp_path), [0, 2]), (save_second(deep, tmp_path), [3, 4])
    slices = [{"sources": [{"model": path, "layer_range": span}]} for path, span in parts]
    stacked = ws.merge({"merge_method": "passthrough", "slices": slices, "allow_crimes": True})
    found = tiny.loaded(stacked.save(tmp_path / "out")).model.layers[2]
    torch.testing.assert_close(found.state_dict(), deep.model.layers[3].state_dict())


def test_experts_of_which_one_is_missing_are_not_fused(tmp_path):
    base = build("Qwen3MoeForCausalLM")
    damaged = saved_old(tiny.tuned(base, 1), tmp_path)
    tensors = {name: x.clone() for name, x in tiny.tensors_in(damaged).items()}
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(tensors, Path(damaged, "model.safetensors"))
    with pytest.raises(ws.InputError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        half_of(damaged, saved_new(base, tmp_path))


def test_load_into_fuses_experts_without_a_second_model(tmp_path, monkeypatch):
    model = build("Qwen3MoeForCausalLM")
    tuned = tiny.tuned(model, 1)
    checkpoint = ws.load(saved_old(tuned, tmp_path))
    monkeypatch.setattr(type(model), "from_pretrained", None)
    checkpoint.load_into(model)
    torch.testing.assert_close(model.state_dict(), tuned.state_dict())


def text_only(base, **settings):
    """A fine-tune of just the language model."""
    config = copy.deepcopy(base.config.text_config)
    config.update(settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.load_state_dict(base.model.language_model.state_dict())
    model.lm_head.load_state_dict(base.lm_head.state_dict())
    return tiny.tuned(model, 1)


@pytest.mark.parametrize("save_base", [saved_old, saved_new])
@pytest.mark.parametrize("class_name", MULTIMODAL)
def test_a_text_only_fine_tune_merges_with_its_base(class_name, save_base, tmp_path):
    base = build(class_name)
    tuned = text_only(base)
    with pytest.warns(WeightsmithNote) as notes:
        merged = half_of(tiny.saved(tuned, tmp_path / "tuned"), save_base(base, tmp_path))
    assert any("text-only" in str(note.message) for note in notes)
    found = tiny.loaded(merged.save(tmp_path / "out"))
    base.model.language_model.load_state_dict(halfway(base.model.language_model, tuned.model))
    if not tuned.config.tie_word_embeddings:
        base.lm_head.load_state_dict(halfway(base.lm_head, tuned.lm_head))
    torch.testing.assert_close(found.state_dict(), base.state_dict())


@pytest.mark.parametrize("class_name", MULTIMODAL)
def test_a_text_only_model_that_comes_first_gives_a_text_only_result(class_name, tmp_path):
    base = build(class_name)
    tuned = text_only(base)
    paths = [tiny.saved(tuned, tmp_path / "tuned"), saved_old(base, tmp_path)]
    with pytest.warns(WeightsmithWarning, match="The result is text-only"):
        merged = ws.merge("linear", paths, weight=1)
    found = tiny.loaded(merged.save(tmp_path / "out"))
    assert type(found) is type(tuned)
    expected = halfway(tuned.model, base.model.language_model)
    torch.testing.assert_close(found.model.state_dict(), expected)


def test_a_text_only_model_is_compared_with_the_language_model(tmp_path):
    base = build("LlavaForConditionalGeneration")
    tuned = tiny.saved(text_only(base, hidden_act="relu"), tmp_path / "tuned")
    base_path = saved_old(base, tmp_path)
    with pytest.raises(ws.InputError, match='hidden_act is "silu" and "relu"'):
        half_of(tuned, base_path)
    expected = tiny.config_in(base_path)
    expected["text_config"]["hidden_act"] = "relu"
    assert half_of(tuned, base_path, config_from=tuned).config == expected
    with pytest.raises(ws.InputError, match="only one of them is multimodal"):
        half_of(tuned, base_path, config_from=tuned, head_from=tuned)


def test_a_layer_that_computes_by_its_number_moves_only_on_request(tmp_path):
    sizes = {"vocab_size": 48, "n_embd": 16, "n_layer": 3, "n_head": 2}
    model = tiny.build("GPT2LMHeadModel", **sizes, scale_attn_by_inverse_layer_idx=True)
    path = tiny.saved(model, tmp_path / "model")

    def cut(*span, **keys):
        slices = [{"sources": [{"model": path, "layer_range": span}]}]
        return ws.merge({"merge_method": "passthrough", "slices": slices, **keys})

    assert cut(0, 2).config["n_layer"] == 2
    with pytest.raises(ws.InputError, match="scale_attn_by_inverse_layer_idx"):
        cut(1, 3)
    with pytest.warns(WeightsmithWarning, match="in another place"):
        assert cut(1, 3, allow_crimes=True).config["n_layer"] == 2


@pytest.mark.parametrize(
    ("script", "table"),
    [
        ("generate_conversions.py", "interop/conversions.json"),
        ("generate_config_defaults.py", "config_defaults.json"),
    ],
)
def test_a_table_from_transformers_is_current(script, table, capsys, monkeypatch):
    """After an upgrade of transformers, `make docs` writes it again."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    runpy.run_path(str(ROOT / "docs" / script), run_name="__main__")
    stored = (ROOT / "src/weightsmith/weights" / table).read_text()
    assert json.loads(capsys.readouterr().out) == json.loads(stored)
