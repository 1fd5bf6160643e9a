"""Merges that are written as adapters, against float64 algebra, peft, and the merged model."""

import copy
import json
import math
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import llama_cpp
import tiny
import tiny_tokenizers
import weightsmith as ws
from weightsmith.cli import main
from weightsmith.diagnostics.errors import InputError, WeightsmithWarning
from weightsmith.merging.adapter_merging import merge_adapter
from weightsmith.merging.adapters.linearity import adds_to_base
from weightsmith.merging.methods import METHODS
from weightsmith.merging.methods.method import needs_of
from weightsmith.merging.recipe.schema import Recipe
from weightsmith.weights.interop.adapters.factoring import joined
from weightsmith.weights.io import hub
from weightsmith.weights.loading import load_adapter

pytestmark = pytest.mark.filterwarnings(
    "ignore::weightsmith.diagnostics.errors.WeightsmithNote", "ignore::UserWarning:peft"
)

IDS = torch.arange(1, 41).reshape(2, 20)
ABSENT = "nobody/base"
BASE = tiny.llama()


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The names that were looked for on the Hub, where nothing is found."""
    asked = []

    def refuse(self, name, *arguments, **options):
        asked.append(name)
        raise InputError(f"{name} is out of reach.")

    monkeypatch.setattr(hub.HubFolder, "__init__", refuse)
    return asked


def trained(folder, seed, base=BASE, named=ABSENT, kind=peft.LoraConfig, **settings):
    settings.setdefault("target_modules", ["q_proj", "v_proj", "down_proj"])
    model = peft.get_peft_model(copy.deepcopy(base), kind(**settings))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    return str(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    a = trained(folder / "a", 1, r=2, lora_alpha=6, task_type="CAUSAL_LM")
    b = trained(folder / "b", 2, r=3, use_rslora=True, target_modules=["q_proj", "up_proj"])
    return tiny.saved(BASE, folder / "base"), a, b


def recipe(method, models, weights=None, **keys):
    entries = [{"model": model} for model in models]
    for entry, weight in zip(entries, weights or [], strict=False):
        entry["parameters"] = {"weight": weight}
    return {"merge_method": method, "models": entries, **keys}


def wrapped(folder, base=BASE):
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def deltas(folder):
    """What peft adds to each layer."""
    layers = wrapped(folder).base_model.model.named_modules()
    return {
        name: layer.get_delta_weight("default").detach().double().numpy()
        for name, layer in layers
        if hasattr(layer, "get_delta_weight")
    }


def assert_gives(adapter, merged, base=BASE):
    expected = merged.load_into(copy.deepcopy(base))
    assert (logits(expected) - logits(base)).abs().max() > 1e-3
    torch.testing.assert_close(logits(wrapped(adapter, base)), logits(expected), atol=1e-5, rtol=0)


def test_a_sum_is_exact_without_a_base_and_is_pefts_concatenation(files, tmp_path, no_hub):
    _, a, b = files
    result = merge_adapter(recipe("task_arithmetic", [a, b], [0.7, -0.4]))
    out = result.save(tmp_path / "out", fsync=False)
    assert (result.error, no_hub) == (0, [])
    ranks = {name.split(".")[-2]: rank for name, rank in result.ranks.items()}
    assert ranks == {"q_proj": 5, "v_proj": 2, "down_proj": 2, "up_proj": 3}
    model = wrapped(a)
    model.load_adapter(b, "b")
    model.add_weighted_adapter(["default", "b"], [0.7, -0.4], "sum", combination_type="cat")
    model.set_adapter("sum")
    torch.testing.assert_close(logits(wrapped(out)), logits(model), atol=1e-5, rtol=0)
    settings = json.loads((out / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["task_type"]) == (ABSENT, "CAUSAL_LM")


FILTERED = [{"filter": "q_proj", "value": [0.1, 0.9, 0.3]}, {"value": 0.6}]
UNNORMALISED = {"parameters": {"normalize": False}}


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize(
    ("method", "weights", "keys"),
    [
        ("linear", [3, 1], {}),
        ("linear", [FILTERED, 0.2], {}),
        ("linear", [1.5, -0.5], UNNORMALISED),
        ("task_arithmetic", [FILTERED, [1, 0]], {"parameters": {"lambda": 0.8, "normalize": True}}),
        ("task_arithmetic", [1, 1], {"tensors": [{"filter": "layers.1.", "use": "base"}]}),
        ("passthrough", [None], {}),
    ],
)
def test_it_gives_the_merged_model(files, tmp_path, method, weights, keys, has_base):
    base, *adapters = files

    def on(name):
        models = [f"{name}+{adapter}" for adapter in adapters[: len(weights)]]
        named = {"base_model": name} if method == "task_arithmetic" else {}
        return recipe(method, models, [w for w in weights if w is not None], **keys, **named)

    result = merge_adapter(on(base if has_base else ABSENT), strict=True)
    assert result.error == 0
    assert_gives(result.save(tmp_path / "out", fsync=False), ws.merge(on(base)))


def of_deltas(name):
    stage = Recipe.model_validate(recipe(name, ["a"], base_model="base"))
    return not needs_of(METHODS[name]).data and adds_to_base(stage) and METHODS[name].most != 1


@pytest.mark.parametrize("method", list(filter(of_deltas, METHODS)))
def test_methods_of_deltas_need_no_base(files, tmp_path, method, no_hub):
    base, *adapters = files
    settings = {"weight": 0.6, "density": 0.5}
    settings = {key: x for key, x in settings.items() if key in METHODS[method].model_fields}

    def on(name):
        models = [f"{name}+{adapter}" for adapter in adapters]
        return recipe(method, models, base_model=name, parameters=settings)

    out = merge_adapter(on(ABSENT), rank=16).save(tmp_path / "out", fsync=False)
    assert not no_hub
    merged, ours = ws.merge(on(base)).state_dict(), deltas(out)
    for name, old in BASE.state_dict().items():
        change = ours.get(name.removesuffix(".weight"), 0)
        np.testing.assert_allclose((merged[name] - old).numpy(), change, atol=2e-4)


def test_stages_that_are_stored_or_that_scale_on_the_way(files, tmp_path):
    base, a, b = files

    def on(name):
        both = [f"{name}+{a}", f"{name}+{b}"]
        stages = [recipe("linear", both, [1, 1], name="double", **UNNORMALISED)]
        for n in range(6):
            models, weights = ["double", name], [0.1 * n + 0.1, 0.8 - 0.2 * n]
            stages.append(recipe("linear", models, weights, name=f"s{n}", **UNNORMALISED))
        stages.append(recipe("linear", [f"s{n}" for n in range(6)], range(1, 7)))
        path = tmp_path / f"{len(name)}.yml"
        path.write_text("\n---\n".join(map(json.dumps, stages)))
        return path

    result = merge_adapter(on(ABSENT))
    assert (result.error, max(result.ranks.values())) == (0, 5)
    assert_gives(result.save(tmp_path / "out", fsync=False), ws.merge(on(base)))


def test_the_true_rank_is_found(files, tmp_path):
    _, a, b = files
    twin = str(shutil.copytree(a, tmp_path / "twin"))
    assert set(merge_adapter(recipe("linear", [a, twin], [1, 2])).ranks.values()) == {2}
    left = merge_adapter(recipe("task_arithmetic", [a, b, twin], [1, 1, -1]))
    assert set(left.ranks.values()) == {3}
    assert len(left.ranks) == 8


@pytest.mark.parametrize("method", ["task_arithmetic", "magmax"])
@pytest.mark.parametrize("limit", [{"rank": 2}, {"max_error": 0.45}])
def test_truncation_is_the_best_and_its_error_is_true(files, tmp_path, method, limit):
    _, a, b = files
    keys = {"parameters": {"lambda": 1}}
    result = merge_adapter(recipe(method, [a, b], [1, 0.5], **keys), **limit)
    ours, of_a, of_b = deltas(result.save(tmp_path / "out", fsync=False)), deltas(a), deltas(b)
    missed, whole = [], []
    for name in of_a | of_b:
        x, y = of_a.get(name, 0), 0.5 * of_b.get(name, 0)
        change = x + y if method == "task_arithmetic" else np.where(abs(x) > abs(y), x, y)
        values = np.linalg.svd(change, compute_uv=False)
        tails = [np.linalg.norm(values[n:]) / np.linalg.norm(values) for n in range(17)]
        rank = limit.get("rank") or next(n for n, tail in enumerate(tails) if tail <= 0.45)
        assert result.ranks[f"{name}.weight"] == rank
        missed.append(np.linalg.norm(change - ours[name]))
        whole.append(np.linalg.norm(change))
        assert missed[-1] / whole[-1] == pytest.approx(tails[rank], abs=1e-5)
    assert result.error == pytest.approx(np.linalg.norm(missed) / np.linalg.norm(whole), rel=1e-4)


def test_truncation_is_pefts_svd(tmp_path):
    # peft's own `svd` counts an adapter's scale twice, so these have the scale 1.
    a, b = (trained(tmp_path / str(n), n, r=3, lora_alpha=3) for n in (1, 2))
    model = wrapped(a)
    model.load_adapter(b, "b")
    model.add_weighted_adapter(["default", "b"], [1, 0.5], "cut", "svd", svd_rank=2)
    model.set_adapter("cut")
    result = merge_adapter(recipe("task_arithmetic", [a, b], [1, 0.5]), rank=2)
    out = result.save(tmp_path / "out", fsync=False)
    torch.testing.assert_close(logits(wrapped(out)), logits(model), atol=1e-4, rtol=0)


def test_long_factors_are_joined_in_blocks():
    random = np.random.default_rng(0)
    shapes = [(70_000, 5), (5, 30), (70_000, 4), (4, 30)]
    b1, a1, b2, a2 = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    found = joined([(0.3, b1, a1), (-1e-3, b2, a2)])
    expected = 0.3 * b1.astype(float) @ a1 - 1e-3 * b2.astype(float) @ a2
    assert found.rank == 9
    np.testing.assert_allclose(found.left @ found.right, expected, atol=3e-6)


def test_an_error_is_reached_by_doubling_the_rank():
    change = np.random.default_rng(0).normal(size=(200, 150)).astype(np.float32)
    model, base = {"a.weight": change}, {"a.weight": 0 * change}
    result = ws.extract_lora(model, base, max_error=0.3)
    values = np.linalg.svd(change, compute_uv=False)
    best = next(n for n in range(150) if np.linalg.norm(values[n:]) <= 0.3 * np.linalg.norm(values))
    assert 64 < best <= result.ranks["a.weight"] <= best + 1
    assert result.error <= 0.3
    with pytest.warns(WeightsmithWarning, match="Rank 40 is too low"):
        assert ws.extract_lora(model, base, max_error=0.3, rank=40).ranks == {"a.weight": 40}


@pytest.mark.parametrize(
    ("settings", "needs_base"),
    [
        ({"modules_to_save": ["lm_head", "norm"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head", "o_proj"]}, False),
        ({"kind": peft.LoHaConfig, "r": 2}, False),
        ({"kind": peft.LoKrConfig, "r": 2}, False),
        ({"use_dora": True}, True),
    ],
)
def test_other_kinds_of_adapter(files, tmp_path, settings, needs_base):
    adapters = [trained(tmp_path / str(seed), seed, **settings) for seed in (1, 2)]
    alone = recipe("linear", adapters, [1, 3])
    on_base = recipe("linear", [f"{files[0]}+{adapter}" for adapter in adapters], [1, 3])
    merged = ws.merge(on_base)
    assert_gives(merge_adapter(on_base).save(tmp_path / "on", fsync=False), merged)
    if needs_base:
        with pytest.raises(InputError, match=r"needs its base, as .* is a DoRA.*out of reach"):
            merge_adapter(alone)
    else:
        assert_gives(merge_adapter(alone).save(tmp_path / "off", fsync=False), merged)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties"])
def test_transposed_weights(tmp_path, method):
    base = tiny.build("GPT2LMHeadModel", vocab_size=48, n_embd=16, n_layer=2, n_head=2)
    path = tiny.saved(base, tmp_path / "base")
    settings = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "r": 2}
    adapters = [trained(tmp_path / str(n), n, base, **settings) for n in (1, 2)]
    on_base = recipe(method, [f"{path}+{x}" for x in adapters], [1, 0.5], base_model=path)
    for number, how in enumerate([on_base, recipe(method, adapters, [1, 0.5])]):
        out = merge_adapter(how).save(tmp_path / f"out{number}", fsync=False)
        assert_gives(out, ws.merge(on_base), base)


@pytest.mark.parametrize("targets", [["lm_head", "q_proj"], ["embed_tokens", "q_proj"]])
def test_a_tied_base(tmp_path, targets):
    base = tiny.llama(tie_word_embeddings=True)
    path = tiny.saved(base, tmp_path / "base")
    a, b = (trained(tmp_path / str(n), n, base, target_modules=targets, r=2) for n in (1, 2))
    model = wrapped(a, base)
    model.load_adapter(b, "b")
    model.add_weighted_adapter(["default", "b"], [0.25, 0.75], "sum", combination_type="cat")
    model.set_adapter("sum")
    for number, name in enumerate([ABSENT, path]):
        result = merge_adapter(recipe("linear", [f"{name}+{a}", f"{name}+{b}"], [1, 3]))
        out = result.save(tmp_path / f"out{number}", fsync=False)
        torch.testing.assert_close(logits(wrapped(out, base)), logits(model), atol=1e-5, rtol=0)


def test_a_loha_is_exact_beyond_the_default_rank(tmp_path):
    base = tiny.llama(hidden_size=48, num_hidden_layers=1)
    path = tiny.saved(base, tmp_path / "base")
    loha = trained(tmp_path / "a", 1, base, kind=peft.LoHaConfig, r=6, target_modules=["q_proj"])
    for name in ABSENT, path:
        result = merge_adapter(recipe("task_arithmetic", [f"{name}+{loha}"], [FILTERED]))
        assert list(result.ranks.values()) == [36]
        assert result.error < 1e-5


def test_factors_on_fused_experts(tmp_path):
    base = tiny.build("MixtralForCausalLM", **tiny.LLAMA, num_local_experts=3)
    path = tiny.saved(base, tmp_path / "base")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = {"target_modules": ["q_proj"], "target_parameters": experts, "r": 2}
    adapters = [trained(tmp_path / str(n), n, base, **settings) for n in (1, 2)]

    def on(name):
        models = [f"{name}+{adapter}" for adapter in adapters]
        return recipe("task_arithmetic", models, [0.5, [0, 1]], base_model=name)

    for number, name in enumerate([ABSENT, path]):
        result = merge_adapter(on(name))
        assert (result.error, result.whole, max(result.ranks.values())) == (0, (), 4)
        assert_gives(result.save(tmp_path / f"out{number}", fsync=False), ws.merge(on(path)), base)


def test_whole_models_and_methods_of_whole_weights(files, tmp_path):
    base, a, b = files
    tuned = tiny.saved(tiny.tuned(BASE, 1, 0.05), tmp_path / "tuned")
    mixed = recipe("task_arithmetic", [tuned, f"{base}+{a}"], [0.5, 1], base_model=base)
    slerp = recipe("slerp", [f"{base}+{a}"], base_model=f"{base}+{b}", parameters={"t": 0.3})
    for number, how in enumerate([mixed, slerp]):
        assert_gives(merge_adapter(how).save(tmp_path / str(number), fsync=False), ws.merge(how))


def test_weights_that_scale_the_base_are_refused(files):
    base, a, b = files
    of_others = [{"filter": "o_proj", "value": 0.9}, {"value": 0.5}]
    for name in ABSENT, base:
        models = [f"{name}+{a}", f"{name}+{b}"]
        for how, share in [
            (recipe("linear", models, [1, 1], **UNNORMALISED), "2"),
            (recipe("linear", models, [of_others, 0.5], **UNNORMALISED), "1.4"),
            (recipe("passthrough", models[:1], parameters={"scale": 0.5}), "0.5"),
        ]:
            with pytest.raises(InputError, match=f"multiply the base itself by {share} "):
                merge_adapter(how)


def test_other_refusals(files, tmp_path):
    base, a, b = files
    stranger = trained(tmp_path / "stranger", 3, named="nobody/another")
    wide = trained(tmp_path / "wide", 3, tiny.llama(hidden_size=32))
    early = trained(tmp_path / "early", 3, layers_to_transform=[0, 1])
    heads = [trained(tmp_path / f"head{n}", n, modules_to_save=["lm_head"]) for n in (1, 2)]
    moved = [{"sources": [{"model": f"{base}+{a}", "layer_range": x}]} for x in ([2, 4], [0, 2])]
    for how, message in [
        (recipe("linear", [a, stranger], [1, 1]), "no adapter can hold both"),
        (recipe("linear", [f"x/y+{a}", f"x/y+{stranger}"], [1, 1]), "trained on different bases"),
        (recipe("task_arithmetic", [a], [1], base_model="x/y"), "`base_model` is x/y"),
        (recipe("linear", [a, wide], [1, 1]), "Merge adapters of one base"),
        (recipe("task_arithmetic", [early], [[0, 1]]), "do not show how many"),
        (recipe("task_arithmetic", heads, [1, 1]), "lm_head.weight in full"),
        (recipe("linear", [a, heads[0]], [1, 1]), "the same tensors in full"),
        (recipe("karcher", [a, b]), "karcher depends on the base's weights"),
        (recipe("ties", [a, b], [1, 1], parameters={"trim": "model"}), "trim: model"),
        (recipe("task_arithmetic", [a, b], [0, 0]), "changes no layer"),
        (recipe("linear", [base], [1]), "Set `base_model`"),
        (recipe("linear", [a], [1], tensors=[{"filter": "q_", "use": "drop"}]), "cannot add, rem"),
        ({"merge_method": "passthrough", "slices": moved}, "move layers"),
    ]:
        with pytest.raises(InputError, match=message):
            merge_adapter(how)
    for option, message in [
        ({"rank": 0}, "at least 1"),
        ({"max_error": 5}, "give 0.05"),
        ({"max_error": float("nan")}, "give 0.05"),
        ({"dialect": "koyha"}, "kohya"),
    ]:
        with pytest.raises(InputError, match=message):
            merge_adapter(recipe("linear", [a, b], [1, 1]), **option)


def test_tokenizers_and_chat_templates_come_along(files, tmp_path):
    adapters = [shutil.copytree(x, tmp_path / Path(x).name) for x in files[1:]]
    for adapter in adapters:
        tiny.add_tokenizer(adapter)
    template = "{% for m in messages %}{{ m.content }}X{% endfor %}"
    (adapters[1] / "chat_template.jinja").write_text(template)
    how = recipe("task_arithmetic", map(str, adapters), [1, 1])
    out = merge_adapter(how).save(tmp_path / "out", fsync=False)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, len(tokenizer)) == (template, 48)
    (adapters[0] / "chat_template.jinja").write_text(template.replace("X", "Y"))
    with pytest.raises(InputError, match="chat templates"):
        merge_adapter(how)


def test_the_command(files, tmp_path, capsys):
    _, a, b = files
    path, out = tmp_path / "recipe.yml", tmp_path / "out"
    path.write_text(json.dumps(recipe("ties", [a, b], [1, [0.2, 1]], dtype="float16")))
    command = ["merge", str(path), str(out), "--adapter", "--rank", "3", "--no-fsync"]
    assert main([*command, "--dry-run"]) == 0
    assert "which is not needed" in capsys.readouterr().out
    assert not out.exists()
    assert main([*command, "--quiet"]) == 0
    assert "Relative error left: 0." in capsys.readouterr().out
    tensors = load_file(out / "adapter_model.safetensors")
    assert {x.dtype for x in tensors.values()} == {np.dtype("float16")}
    card = (out / "README.md").read_text()
    assert f"base_model: {ABSENT}\nbase_model_relation: adapter\n" in card
    assert main(command) == 2
    assert main([*command, "--overwrite"]) == 0
    again = ["merge", str(out / "recipe.yml"), str(tmp_path / "again"), *command[3:]]
    assert main(again) == 0
    np.testing.assert_equal(load_file(tmp_path / "again/adapter_model.safetensors"), tensors)
    capsys.readouterr()
    assert main(["merge", str(path), str(tmp_path / "model"), "--rank", "3"]) == 2
    assert "Add --adapter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "dialect"), [("x.safetensors", "peft"), ("x.safetensors", "kohya"), ("x", "mlx")]
)
def test_files_and_dialects(files, tmp_path, name, dialect):
    base, a, b = files
    how = recipe("linear", [a, b], [1, 2])
    out = merge_adapter(how, dialect=dialect).save(tmp_path / name, fsync=False)
    expected = ws.merge(recipe("linear", [f"{base}+{a}", f"{base}+{b}"], [1, 2]))
    torch.testing.assert_close(ws.load(f"{base}+{out}").state_dict(), expected.state_dict())
    assert merge_adapter(recipe("passthrough", [str(out)])).dialect == dialect


def test_a_gguf_adapter_runs_in_llama_cpp(tmp_path):
    base = tiny.llama(vocab_size=tiny_tokenizers.ROWS, hidden_size=64, num_hidden_layers=2)
    path = tiny.saved(base, tmp_path / "base")
    tiny_tokenizers.save(next(iter(tiny_tokenizers.KINDS)), Path(path))
    adapters = [trained(tmp_path / str(n), n, base, path, r=n + 1) for n in (1, 2)]
    how = recipe("task_arithmetic", adapters, [1, 0.5], base_model=path)
    lora = merge_adapter(how).save(tmp_path / "lora.gguf", fsync=False, quantize="F32")
    model = ws.load(path).save(tmp_path / "base.gguf", fsync=False)
    expected = logits(ws.merge(how).load_into(copy.deepcopy(base)))[0]
    np.testing.assert_allclose(llama_cpp.logits(model, IDS[0].tolist(), lora), expected, atol=2e-3)


def products(path):
    changes = load_adapter(path).changes
    return {name: x.scale * x.delta().numpy().astype(np.float64) for name, x in changes.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("method", "rank"), [("linear", None), ("linear", 4), ("ties", 24)])
def test_the_error_counts_the_rounding_of_the_factors(files, tmp_path, dtype, method, rank):
    how = recipe(method, files[1:], [1, 2])
    exact = products(merge_adapter(how, max_error=0).save(tmp_path / "exact", fsync=False))
    result = merge_adapter({**how, "dtype": dtype}, rank=rank)
    ours = products(result.save(tmp_path / "out", fsync=False))
    missed = math.hypot(*(np.linalg.norm(ours[name] - x) for name, x in exact.items()))
    error = missed / math.hypot(*map(np.linalg.norm, exact.values()))
    assert result.error == pytest.approx(error, rel=0.02)
    assert f"rounding the factors to {dtype}" in "".join(result.summary(tmp_path / "out"))


def test_an_allowed_error_leaves_room_for_rounding(files):
    how = recipe("linear", files[1:], [1, 2])
    barely = max(merge_adapter(how, rank=4).errors.values()) * (1 + 1e-6)
    result = merge_adapter({**how, "dtype": "bfloat16"}, max_error=barely)
    assert max(result.errors.values()) <= barely
    with pytest.warns(WeightsmithWarning, match="bfloat16 alone gives an error above 0.0001"):
        merge_adapter({**how, "dtype": "bfloat16"}, max_error=1e-4)


def test_the_error_counts_the_type_of_a_gguf_adapter(tmp_path, capsys):
    base = tiny.llama(hidden_size=64, num_hidden_layers=1)
    adapter = trained(tmp_path / "a", 1, base, tiny.saved(base, tmp_path / "base"))
    (path := tmp_path / "recipe.yml").write_text(json.dumps(recipe("passthrough", [adapter])))
    command = ["merge", str(path), str(tmp_path / "x.gguf"), "--adapter", "--quantize"]
    assert main([*command, "Q8_0"]) == 2
    assert main([*command, "bf16"]) == 0
    assert "all of it from rounding the factors to bfloat16" in capsys.readouterr().out
