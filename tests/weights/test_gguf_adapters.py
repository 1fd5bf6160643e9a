"""A GGUF adapter gives in llama.cpp the logits that peft does, and reads back as it was."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gguf_models as models
import llama_cpp
import weightsmith as ws
from weightsmith.cli import main
from weightsmith.weights.gguf.configs import CONFIG_KEY

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote", "ignore::UserWarning:peft"
)
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
CASES = {
    "llama": ("llama", {}, {"target_modules": LINEAR}),
    "scales": ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 1}}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "qwen2": ("qwen2", {}, {"target_modules": LINEAR}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 20}, {"target_modules": LINEAR}),
    "phi3": ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "granite4": ("granite4", {}, {"target_modules": ["k_proj", "input_linear", "output_linear"]}),
    "mixtral": ("mixtral", {}, EXPERTS),
    "granitemoe": ("granitemoe", {}, EXPERTS),
}


def trained(folder, family, changes, options):
    """The base's folder, the adapter's folder, and peft's logits."""
    base = models.saved(family, folder / "base", **changes)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "k_proj"], **options}
    torch.manual_seed(1)
    model = peft.get_peft_model(models.loaded(base), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(folder / "adapter")
    return base, folder / "adapter", models.logits(model.eval())


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_and_the_adapter_reads_back(case, tmp_path):
    base, adapter, expected = trained(tmp_path, *CASES[case])
    model, lora = ws.load(base).save(tmp_path / "base.gguf"), tmp_path / "lora.gguf"
    assert convert(adapter, lora) == 0
    assert models.error(llama_cpp.logits(model, models.IDS), expected) > 0.5
    bound = 2e-2 if case == "gemma2" else 1e-3
    assert models.error(llama_cpp.logits(model, models.IDS, lora), expected) < bound
    assert tmp_path.name.encode() not in lora.read_bytes()
    assert "ADAPTER ./lora.gguf" in (tmp_path / "lora.Modelfile").read_text()

    applied = ws.load(f"{model}+{lora}").save(tmp_path / "applied")
    assert models.error(models.logits(models.loaded(applied)), expected) < 1e-3


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    base, adapter, expected = trained(folder, "llama", {}, {})
    assert convert(adapter, folder / "lora.gguf") == 0
    return base, folder / "lora.gguf", expected


def test_converting_back_for_peft(plain, tmp_path):
    base, lora, expected = plain
    assert convert(lora, tmp_path / "back") == 0
    model = peft.PeftModel.from_pretrained(models.loaded(base), tmp_path / "back")
    assert models.error(models.logits(model), expected) < 1e-3


def test_a_chat_template_that_is_left_behind_is_named(tmp_path, capsys):
    base, adapter, _ = trained(tmp_path, "llama", {}, {})
    for folder in base, adapter:
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert convert(adapter, tmp_path / "same.gguf") == 0
    assert "chat template" not in capsys.readouterr().err
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert convert(adapter, tmp_path / "other.gguf") == 0
    assert "another chat template than its base" in capsys.readouterr().err


def test_another_converters_adapter_needs_its_base(plain, tmp_path, capsys):
    base, lora, expected = plain
    other = tmp_path / "other.gguf"
    other.write_bytes(lora.read_bytes().replace(CONFIG_KEY.encode(), b"x" * len(CONFIG_KEY)))
    assert convert(other, tmp_path / "back") == 2
    assert "--base" in capsys.readouterr().err
    assert convert(other, tmp_path / "back", "--base", base) == 0
    for adapter in other, tmp_path / "back":
        applied = ws.load(f"{base}+{adapter}").load_into(models.loaded(base))
        assert models.error(models.logits(applied), expected) < 1e-3


@pytest.mark.parametrize(
    ("changes", "options", "flags", "named"),
    [
        ({}, {"use_dora": True}, [], "DoRA"),
        ({}, {"modules_to_save": ["norm"]}, [], "holds only factors"),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}, [], "tied"),
        ({}, {}, ["--quantize", "Q4_0"], "F32, F16 or BF16"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(changes, options, flags, named, tmp_path, capsys):
    _, adapter, _ = trained(tmp_path, "llama", changes, options)
    assert convert(adapter, tmp_path / "lora.gguf", *flags) == 2
    assert named in capsys.readouterr().err
    assert not (tmp_path / "lora.gguf").exists()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.integers(4, 1600), st.integers(0, 255), min_size=1, max_size=3))
def test_damaged_headers(plain, damage):
    base, lora, _ = plain
    content, path = bytearray(lora.read_bytes()), lora.with_name("damaged.gguf")
    for place, byte in damage.items():
        content[place] = byte
    path.write_bytes(content)
    with models.read_or_named(path):
        assert "model.norm.weight" in ws.load(f"{base}+{path}")
