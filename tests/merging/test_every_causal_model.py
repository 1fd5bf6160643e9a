"""Each causal language model class is merged, stacked and made an adapter, or refused by name."""

import copy
from pathlib import Path

import peft
import pytest
import torch

import causal_models
import tiny
import weightsmith as ws
from causal_models import CLASSES, NOT_BUILT, logits

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote",
    "ignore:No module or slice of the recipe covers",  # the towers beside a stacked text decoder
    "ignore:.* lacks some tensors",  # it may come with a refusal
)

BOUND = "depend on each layer's place"
# For each check, the classes that are refused, with words from the message. No others may be.
REFUSED = {
    "Merged": {},
    "Merged across layouts": dict.fromkeys(
        ["DoryForCausalLM", "ErgoForCausalLM", "Inkling2ForCausalLM", "Inkling2LoopForCausalLM"],
        "other lacks tensors",
    ),
    "Stacked": {
        "BeamForCausalLM": "scales its residuals",
        "BltForCausalLM": "need one stack",
        "DiffLlamaForCausalLM": "sets its lambda",
        "DoryForCausalLM": BOUND,
        "GPTNeoXJapaneseForCausalLM": "attention.dense_bias",
        "Gemma3nForCausalLM": BOUND,
        "Gemma4ForCausalLM": BOUND,
        "Gemma4ForConditionalGeneration": BOUND,
        "HrmTextForCausalLM": "need one stack",
        "Inkling2ForCausalLM": BOUND,
        "Inkling2LoopForCausalLM": BOUND,
        "JambaForCausalLM": "attn_layer_period",
        "Kolibri1_1ForCausalLM": BOUND,
        "Phi4MultimodalForCausalLM": "need one stack",
        "XLMWithLMHeadModel": "need one stack",
        "Zamba2ForCausalLM": "describes another layer",
        "ZambaForCausalLM": "attn_layer_period",
    },
    "Extracted as an adapter": dict.fromkeys(
        ["DoryForCausalLM", "ErgoForCausalLM", "Inkling2ForCausalLM", "Inkling2LoopForCausalLM"],
        "other names",
    ),
}


class Models:
    """A base and its fine-tune, in memory and as `save_pretrained` writes them."""

    def __init__(self, class_name, folder):
        self.folder = folder
        self.base = tiny.tuned(causal_models.build(class_name), seed=1, scale=0.1)
        self.tuned = tiny.tuned(self.base, seed=2, scale=0.02)
        self.base_logits = logits(self.base)
        self.base_path = tiny.saved(self.base, folder / "base")
        self.tuned_path = tiny.saved(self.tuned, folder / "tuned")
        # What transformers cannot read back itself is no test of ours.
        self.reloaded = self.load(self.base_path)
        torch.testing.assert_close(logits(self.reloaded), self.base_logits)

    def load(self, path):
        model, report = type(self.base).from_pretrained(path, output_loading_info=True)
        assert not any(report.values()), report
        return model

    def compare(self, found, expected):
        found, expected = logits(found), logits(expected)
        error, change = (found - expected).norm(), (self.base_logits - expected).norm()
        assert error < 1e-3 * change, f"off by {error:.2g}, where the change is {change:.2g}"


def merge(models, same_layout=False):
    """One fine-tune has the base's layout, and the other by default that of the loaded model."""
    other = tiny.tuned(models.base, seed=3, scale=0.02)
    paths = [
        models.tuned_path,
        tiny.saved(other, models.folder / "other", save_original_format=same_layout),
    ]
    merged = ws.merge("task_arithmetic", paths, base=models.base_path, weight=[0.6, 0.3])
    out = merged.save(models.folder / "merged", fsync=False)
    with torch.no_grad():
        for base, x, y in zip(
            *(m.parameters() for m in (models.base, models.tuned, other)), strict=True
        ):
            y.copy_(base + 0.6 * (x - base) + 0.3 * (y - base))
    models.compare(models.load(out), other)


def stack(models):
    """The last layer but one is repeated, so that every later layer moves."""
    expected = copy.deepcopy(models.base)
    modules = [x for name, x in expected.named_modules() if "vision" not in name]
    lists = [x for x in modules if isinstance(x, torch.nn.ModuleList)]
    lists = [x for x in lists if len(x) == causal_models.DEPTH] or lists
    layers = max(lists, key=lambda x: sum(p.numel() for p in x.parameters()))
    depth = len(layers)
    spans = [0, depth - 1], [depth - 2, depth]
    slices = [{"sources": [{"model": models.base_path, "layer_range": x}]} for x in spans]
    recipe = {"slices": slices}
    if {"vision_config", "audio_config"} & set(expected.config.sub_configs):
        recipe = {"modules": {"text_decoder": recipe}}
    stacked = ws.merge({"merge_method": "passthrough", **recipe})
    out = stacked.save(models.folder / "stacked", fsync=False)
    copy_layers(expected, layers, [n for span in spans for n in range(*span)])
    models.compare(models.load(out), expected)


def copy_layers(model, layers, order):
    """Each copy keeps its old config, so it computes exactly what it did in its old place."""
    depth, copies = len(layers), [copy.deepcopy(layers[n]) for n in order]
    del layers[:]
    layers.extend(copies)
    owner = next(x for x in model.modules() if layers in x.children())
    for holder in owner, getattr(owner, "config", model.config):
        for key, value in vars(holder).items():
            if isinstance(value, list | tuple) and len(value) == depth:
                vars(holder)[key] = [value[n] for n in order]
            elif key == "cross_attention_layers":
                vars(holder)[key] = [i for i, n in enumerate(order) if n in value]
            elif value == depth and key.endswith(("layers", "n_layer", "num_blocks")):
                vars(holder)[key] = len(order)


def extract(models):
    """At full rank, peft must give the fine-tune."""
    extraction = ws.extract_lora(models.tuned_path, models.base_path, rank=64)
    out = extraction.save(models.folder / "adapter", fsync=False)
    models.compare(peft.PeftModel.from_pretrained(models.reloaded, out), models.tuned)


@pytest.mark.parametrize("class_name", [name for name in CLASSES if name not in NOT_BUILT])
def test_a_class_gives_the_right_logits_or_a_refusal(class_name, tmp_path):
    models = Models(class_name, tmp_path)
    checks = {"Merged across layouts": merge, "Stacked": stack, "Extracted as an adapter": extract}
    for title, check in checks.items():
        if words := REFUSED[title].get(class_name):
            with pytest.raises(ws.InputError, match=words):
                check(models)
        else:
            check(models)
    if class_name in REFUSED["Merged across layouts"]:  # for the others, that covers this
        merge(models, same_layout=True)


def test_the_manual_gives_the_counts_and_names_what_is_refused_or_not_built():
    page = (Path(__file__).parents[2] / "docs/architectures.md").read_text()
    assert set(NOT_BUILT) <= set(CLASSES)
    assert f"has {len(CLASSES)} causal language model classes" in page
    for title, refused in REFUSED.items():
        right = len(CLASSES) - len(NOT_BUILT) - len(refused)
        assert f"| {title} | {right} | {len(refused)} | {len(NOT_BUILT)} |" in page
        for class_name in [*refused, *NOT_BUILT]:
            assert class_name.removesuffix("ForCausalLM") in page
