"""Models that stay in their stored 16 bits, and adapters that run beside their base's weights."""

import copy

import peft
import pytest
import torch
import transformers

import families
import runs
import tiny
import weightsmith as ws
from weightsmith.evaluation.live_model import LiveModel
from weightsmith.evaluation.settings import Scoring
from weightsmith.fusion.live.runner import ModelRunner
from weightsmith.models import holding, narrow
from weightsmith.models.family import Family
from weightsmith.models.heads import Head
from weightsmith.models.holding import Placement
from weightsmith.models.model_set import ModelSet
from weightsmith.tasks.generation import written

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

CPU = Placement(torch.device("cpu"))
IDS = torch.tensor([[3, 9, 4, 17, 5, 2], [8, 8, 30, 6, 7, 2]])
QUERY = "model.layers.0.self_attn.q_proj.weight"
GPT2 = {"vocab_size": 48, "n_embd": 16, "n_layer": 1, "n_head": 2}
T5 = {"vocab_size": 48, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """By default, a processor without bfloat16, for which the tiny models count as large."""

    def set_up(small=0, **capabilities):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
        monkeypatch.setattr(holding, "SMALL_MODEL", small)

    set_up()
    return set_up


def stored(model, folder, dtype=torch.bfloat16):
    tiny.add_tokenizer(folder)
    return tiny.saved(copy.deepcopy(model).to(dtype), folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = tiny.llama(num_hidden_layers=2, tie_word_embeddings=True, attention_bias=True)
    return stored(model, tmp_path_factory.mktemp("base"))


def in_float32(path):
    kind = getattr(transformers, tiny.config_in(path)["architectures"][0])
    return kind.from_pretrained(path, dtype=torch.float32)


def adapter(base, folder, seed=0, size=0.02, **settings):
    """Its folder, and the logits that peft computes."""
    settings = {"target_modules": "all-linear", "r": 2, "lora_alpha": 6, **settings}
    model = peft.get_peft_model(in_float32(base), peft.LoraConfig(**settings)).eval()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return ws.load(tiny.saved(model, folder)), model(IDS).logits


def live(base, precision="fp32", **block):
    models, scoring = ModelSet(base, block), Scoring(device="cpu", precision=precision)
    return LiveModel(models.family(None, placement=CPU), models.base, {}, scoring, 0)


@torch.no_grad()
def logits(model):
    return model.current.module(IDS).logits


def matrix_types(module):
    return {x.dtype for name, x in module.named_parameters() if x.ndim > 1 and "lora" not in name}


@pytest.mark.parametrize(
    ("kept", "hardware", "block", "held", "computed"),
    [
        ("bfloat16", {}, {}, "bfloat16", "float32"),
        ("bfloat16", {"small": 10**6}, {}, "float32", "float32"),
        ("bfloat16", {"small": 10**6, "avx512_bf16": True}, {}, "bfloat16", "bfloat16"),
        ("bfloat16", {"amx_bf16": True}, {}, "bfloat16", "bfloat16"),
        ("float16", {"amx_bf16": True}, {}, "float16", "float32"),
        ("float32", {"amx_bf16": True}, {}, "float32", "float32"),
        ("bfloat16", {"amx_bf16": True}, {"dtype": "float32"}, "float32", "float32"),
        ("float32", {}, {"dtype": "bfloat16"}, "bfloat16", "bfloat16"),
    ],
)
def test_the_types_follow_the_files_and_the_device(
    tmp_path, machine, kept, hardware, block, held, computed
):
    machine(**hardware)
    model = live(stored(tiny.llama(num_hidden_layers=1), tmp_path, getattr(torch, kept)), **block)
    assert matrix_types(model.current.module) == {getattr(torch, held)}
    assert logits(model).dtype == getattr(torch, computed)
    assert narrow.computing_type(model.current.module) == getattr(torch, computed)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_widening_gives_the_values_and_gradients_of_float32(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(narrow, "_CPU_TILE", 1)  # so that 600 rows make three tiles
    made = tiny.llama(num_hidden_layers=1, intermediate_size=600, mlp_bias=True)
    if kind == "gpt2":
        made = tiny.build("GPT2LMHeadModel", n_inner=600, **GPT2)
    path = stored(made, tmp_path)
    found, kept = [], []
    for model in in_float32(path), live(path).current.module:
        kept.clear()
        states = model.get_input_embeddings()(IDS).detach().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            output = model(inputs_embeds=states, labels=IDS)
        found.append((output.logits, *torch.autograd.grad(output.loss, states)))
    torch.testing.assert_close(*found)
    assert {x.dtype for x in kept if sorted(x.shape) == [16, 600]} == {torch.bfloat16}


def test_a_widened_model_writes_what_it_does_in_float32(base):
    family, model = live(base).current, in_float32(base)
    expected = model.generate(IDS, max_new_tokens=4, do_sample=False)[:, IDS.shape[1] :]
    texts = family.inputs.tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert written(family.module, family.inputs, IDS.tolist(), 4, ()) == texts


def test_scaled_embeddings_are_widened_before_they_are_scaled(tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    path = stored(tiny.build("Gemma3ForCausalLM", vocab_size=48, **sizes), tmp_path)
    found, expected = (
        x.get_input_embeddings() for x in (live(path).current.module, in_float32(path))
    )
    assert found.weight.dtype == torch.bfloat16
    torch.testing.assert_close(found(IDS), expected(IDS), rtol=1e-6, atol=0)


def test_an_encoder_decoder_is_widened_too(tmp_path):
    path = stored(tiny.build("T5ForConditionalGeneration", **T5), tmp_path)
    model, inputs = live(path).current.module, {"input_ids": IDS, "decoder_input_ids": IDS}
    assert model.shared.weight.dtype == torch.bfloat16
    torch.testing.assert_close(model(**inputs).logits, in_float32(path)(**inputs).logits)


def test_a_model_that_reads_its_own_matrices_is_held_in_float32(base, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.up_proj(x) @ self.down_proj.weight.T)
    with pytest.warns(UserWarning, match="it is held in float32"):
        model = live(base)
    torch.testing.assert_close(logits(model), in_float32(base)(IDS).logits)


@pytest.mark.parametrize("hardware", [{}, {"amx_bf16": True}])
def test_weights_in_float32_are_not_rounded_to_the_type_of_the_base(
    base, tmp_path, machine, hardware
):
    machine(**hardware)
    model = live(base)
    first = logits(model)
    for rows in 48, 50:  # the second needs a model of its own
        expert = tiny.tuned(in_float32(base), 1, scale=1e-5)
        expert.resize_token_embeddings(rows, mean_resizing=False)
        model.use(ws.load(tiny.saved(expert, tmp_path / str(rows))))
        torch.testing.assert_close(logits(model), expert(IDS).logits, atol=1e-7, rtol=1e-6)
    model.use(ws.load(base))
    assert matrix_types(model.current.module) == {torch.bfloat16}
    assert torch.equal(logits(model), first)


def test_a_head_is_float32_beside_a_bfloat16_backbone(base, machine):
    machine(amx_bf16=True)
    family = ModelSet(base, "sequence_classifier").family(Head(2, ("a", "b")), placement=CPU)
    assert matrix_types(family.module.model) == {torch.bfloat16}
    assert family.module.score.weight.dtype == family.module(IDS).logits.dtype == torch.float32


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_changing_adapters_writes_no_weight_and_rounds_nothing(base, tmp_path, monkeypatch, kind):
    if kind == "gpt2":
        base = stored(tiny.build("GPT2LMHeadModel", **GPT2), tmp_path / "base")
    settings = {"fan_in_fan_out": kind == "gpt2"}
    adapters = [
        adapter(base, tmp_path / "a", 1, use_rslora=True, **settings),
        adapter(base, tmp_path / "b", 2, size=1e-4, **settings),  # bfloat16 would round it away
        (ws.load(base), in_float32(base)(IDS).logits),
    ]
    assert not torch.allclose(adapters[1][1], adapters[2][1], atol=1e-6, rtol=0)
    model = live(base)
    monkeypatch.setattr(Family, "fill", None)
    for checkpoint, expected in adapters * 2:
        model.use(checkpoint)
        torch.testing.assert_close(logits(model), expected, atol=2e-7, rtol=0)


def test_an_adapter_stays_beside_weights_that_autocast_will_round(base, tmp_path, machine):
    machine(small=10**9)
    model = live(base, precision="bf16")
    model.use(adapter(base, tmp_path / "a", size=1e-4)[0])
    held = model.current.module.state_dict()[QUERY]
    assert torch.equal(held, in_float32(base).state_dict()[QUERY])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_adapter_in_float32_weights_leaves_nothing_for_the_next(base, tmp_path, machine, kind):
    machine(small=10**9)
    if kind == "gpt2":
        base = stored(tiny.build("GPT2LMHeadModel", **GPT2), tmp_path / "base")
    first = adapter(base, tmp_path / "a", 1, fan_in_fan_out=kind == "gpt2")
    second = adapter(base, tmp_path / "b", 2, size=1e-4, fan_in_fan_out=kind == "gpt2")
    plain = ws.load(base), in_float32(base)(IDS).logits
    model = live(base)
    for checkpoint, expected in first, first, second, plain, first:
        model.use(checkpoint)
        torch.testing.assert_close(logits(model), expected, atol=2e-7, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens"]}],
)
def test_other_adapters_are_baked(base, tmp_path, machine, settings):
    machine(small=10**6)
    model, plain = live(base), adapter(base, tmp_path / "plain")
    for checkpoint, expected in plain, adapter(base, tmp_path / "other", **settings), plain:
        model.use(checkpoint)
        torch.testing.assert_close(logits(model), expected)


def test_a_method_that_reads_weights_gets_the_experts_own(base, tmp_path):
    model, (expert, expected) = live(base), adapter(base, tmp_path)
    runner = ModelRunner(model, {}, {}, 0)
    runner.use(expert)
    weights = runner.load(expert)
    merged = peft.PeftModel.from_pretrained(in_float32(base), tmp_path).merge_and_unload()
    torch.testing.assert_close(weights[QUERY], merged.state_dict()[QUERY])
    assert weights[QUERY].requires_grad
    torch.testing.assert_close(logits(model), expected)  # the adapter is not added twice
    weights[QUERY].data.zero_()
    runner.use(expert)
    torch.testing.assert_close(logits(model), expected)
    with torch.no_grad():  # as a task's own `evaluate` may
        runner.module.get_parameter(QUERY).zero_()
    runner.use(expert)
    torch.testing.assert_close(logits(model), expected)
    assert runner.load(expert, is_wide=False)[QUERY].dtype == torch.bfloat16


def test_so_does_a_task_of_the_users(base, tmp_path, machine):
    class Size(ws.Task):
        higher_is_better = True

        def forward(self, model, batch):
            return model(IDS, labels=IDS).loss

        def loss(self, output, batch):
            return output

        def evaluate(self, model, phase):
            return {"size": model.get_parameter(QUERY).norm().item()}

    machine(small=10**6)
    expert = adapter(base, tmp_path, size=0.1)[0]
    results = ws.TaskPool({"size": Size({"test": runs.points()})}, ws.ModelPool(base)).evaluate(
        {"expert": expert}
    )
    assert results["expert"].mean == pytest.approx(
        expert.to("float32")[QUERY].torch().norm().item()
    )


def train(base, out, *hooks, **model):
    task = families.writing_tasks("causal_lm")["echo"] | {"metrics": []}
    model = {"type": "causal_lm", "path": base, **model}
    return runs.train(out, "stop.max_steps=3", model=model, task=task, hooks=hooks)


@pytest.mark.parametrize("lora", [{"rank": 2}, {"rank": 2, "merge": True}])
def test_lora_on_a_16_bit_base_learns_what_it_does_in_float32(base, tmp_path, lora):
    train(base, tmp_path / "wide", lora=lora, dtype="float32")
    # A run may go on with the base held in another way.
    train(base, tmp_path / "narrow", runs.stop_at(1), lora=lora, dtype="float32")
    seen = []
    note = runs.Call(on_step_end=lambda run: seen.append(matrix_types(run.model)))
    train(base, tmp_path / "narrow", note, lora=lora)
    assert seen == [{torch.bfloat16}] * 2
    found, expected = (tiny.tensors_in(tmp_path / x / "model") for x in ("narrow", "wide"))
    torch.testing.assert_close(found, expected)


def test_what_is_trained_is_float32(base, tmp_path, machine):
    for hardware, lora in ({}, {"dora": True}), ({"amx_bf16": True}, {"rank": 2}):
        machine(**hardware)
        model = train(base, tmp_path / next(iter(lora)), lora=lora).model
        assert matrix_types(model) == {torch.bfloat16}
        assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}
    assert matrix_types(train(base, tmp_path / "whole").model) == {torch.float32}
    thaw = runs.Call(on_step_end=lambda run: run.model.requires_grad_())
    with pytest.raises(ws.InputError, match="has been unfrozen"):
        train(base, tmp_path / "thawed", thaw, lora={"rank": 2})


def test_scores_are_cached_by_type_and_experts_are_not(base, tmp_path, machine):
    def run():
        results = ws.run(
            out=tmp_path,
            quiet=True,
            base=base,
            model={"lora": {"rank": 2}},
            tasks={
                name: task | {"metrics": ["perplexity"]}
                for name, task in families.writing_tasks("causal_lm").items()
            },
            train={"stop": {"max_steps": 1}},
            merges={"m": "fisher"},
            evaluate={"resamples": 0},
        )
        assert not results.failures
        steps = (tmp_path / "experts/echo/metrics.jsonl").stat().st_mtime_ns
        return results["base"].scores["echo"], steps

    widened, trained = run()
    machine(amx_bf16=True)
    rounded, trained_again = run()
    assert trained_again == trained
    assert rounded != widened
    assert rounded == pytest.approx(widened, rel=0.02)
    assert matrix_types(ws.Predictor(tmp_path / "merges/m").module("echo")) == {
        getattr(torch, ws.load(tmp_path / "merges/m").dtype.name)
    }
