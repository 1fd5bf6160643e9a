"""Averages of the checkpoints that the Trainer, peft and weightsmith's own trainer write."""

import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import tiny
import weightsmith as ws
from weightsmith.cli import main
from weightsmith.diagnostics.errors import InputError, WeightsmithWarning

STEPS = 8, 9, 10, 11  # in the alphabet's order, 10 would come first


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (4, 6))]
    settings = transformers.TrainingArguments(
        folder, max_steps=11, save_steps=1, save_total_limit=4, learning_rate=3e-3, use_cpu=True
    )
    transformers.Trainer(tiny.llama(), settings, train_dataset=rows).train()
    return folder


def states_of(run):
    return [tiny.tensors_in(run / f"checkpoint-{step}") for step in STEPS]


def mean(states):
    return {name: torch.stack([own[name] for own in states]).mean(0) for name in states[0]}


def moving_average(states, decay):
    average = states[0]
    for state in states[1:]:
        average = {name: decay * x + (1 - decay) * state[name] for name, x in average.items()}
    return average


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_the_command_averages_the_last_checkpoints_and_lists_them(run, tmp_path, capsys):
    assert main(["average", str(run), "--out", str(tmp_path / "out"), "--last", "3"]) == 0
    assert_close(tiny.loaded(tmp_path / "out").state_dict(), mean(states_of(run)[1:]))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("0.")]
    assert lines == [f"0.3333  {run}/checkpoint-{step}" for step in STEPS[1:]]


def test_a_trainers_folder_named_as_a_model_points_to_a_checkpoint(run):
    with pytest.raises(InputError, match=f"such as {run}/checkpoint-"):
        ws.load(run)


@pytest.mark.parametrize("decay", [0, 0.8])
def test_a_moving_average_goes_by_step_however_the_shell_lists_them(run, decay):
    expected = moving_average(states_of(run), decay)
    for sources in run, sorted(run.glob("checkpoint-*")):
        assert_close(ws.average_checkpoints(sources, ema=decay).state_dict(), expected)


def test_verls_actors_are_found_and_ordered(run, tmp_path):
    for step, state in zip(STEPS, states_of(run), strict=True):
        (actor := tmp_path / f"global_step_{step}/actor").mkdir(parents=True)
        torch.save(state, actor / "model_world_size_1_rank_0.pt")
        torch.save({"position": step}, actor.parent / "data.pt")
    for sources in tmp_path, sorted(tmp_path.glob("*/actor")):
        found = ws.average_checkpoints(sources, last=2).state_dict()
        assert_close(found, mean(states_of(run)[2:]))


def test_each_of_several_runs_gives_its_last(run, tmp_path):
    for step in 8, 9:
        shutil.copytree(run / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    found = ws.average_checkpoints([run, tmp_path], last=1).state_dict()
    assert_close(found, mean(states_of(run)[1::2]))
    with pytest.raises(InputError, match="follows one run"):
        ws.average_checkpoints([run, tmp_path], ema=0.5)
    with pytest.warns(WeightsmithWarning, match="only 2 checkpoints, and not 5"):
        ws.average_checkpoints(tmp_path, last=5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_sharded_checkpoints_borrow_a_config(run, tmp_path):
    for step, state in zip(STEPS, states_of(run), strict=True):
        dcp.save(
            {"model": state}, checkpoint_id=tmp_path / f"checkpoint-{step}/pytorch_model_fsdp_0"
        )
    out, base = tmp_path / "out", run / "checkpoint-8"
    assert main(["average", str(tmp_path), "--out", str(out), "--base", str(base), "-q"]) == 0
    assert_close(tiny.loaded(out).state_dict(), mean(states_of(run)))


def test_the_products_of_lora_factors_are_averaged(llamas, tmp_path):
    states = []
    for step in 1, 2:
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.loaded(llamas[0]), lora)
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        states.append(model.merge_and_unload().state_dict())
    assert_close(ws.average_checkpoints(tmp_path).state_dict(), mean(states))
    for config in tmp_path.glob("*/adapter_config.json"):
        config.write_text(config.read_text().replace(llamas[0], "/moved"))
    with pytest.warns(WeightsmithWarning, match="was trained on /moved"):
        assert_close(ws.average_checkpoints(tmp_path, base=llamas[0]).state_dict(), mean(states))


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (["."], {"last": 0}, "1 or more"),
        (["."], {"ema": 1}, "below 1"),
        (["."], {"ema": float("nan")}, "below 1"),
        ([".", "checkpoint-9"], {}, "named twice"),
        (["absent"], {}, "not the folder of a run"),
        (["checkpoint-9", "checkpoint-99"], {}, "checkpoint-99"),
        ([], {}, "Name a run's folder"),
    ],
)
def test_bad_requests_are_refused(run, sources, options, message):
    with pytest.raises(InputError, match=message):
        ws.average_checkpoints([run / name for name in sources], **options)


class Snapshots(ws.Hook):
    def __init__(self, take):
        self._take, self.taken = take, []

    def after_save(self, run):
        self.taken.append({name: x.clone() for name, x in self._take(run.model).items()})


def train(out, model, task, take=torch.nn.Module.state_dict):
    snapshots = Snapshots(take)
    ws.train(
        model=model,
        task=task,
        optimizer={"type": "adamw", "lr": 3e-3},
        loaders={"train": {"batch_size": 2}},
        stop={"max_steps": 3},
        checkpoint={"every_steps": 1},
        hooks=[snapshots],
        out=out,
        quiet=True,
    )
    return snapshots.taken


@pytest.fixture
def language(llamas, tmp_path):
    base = shutil.copytree(llamas[0], tmp_path / "base")
    tiny.add_tokenizer(base)
    task = {"type": "causal_lm", "data": [{"text": "abcdef"}, {"text": "ghijkl"}] * 4}
    return {"type": "causal_lm", "path": str(base)}, task


@pytest.mark.filterwarnings("ignore:The run has no final model")
def test_our_own_run_is_averaged_finished_or_not(language, tmp_path):
    run = tmp_path / "run"
    expected = mean(train(run, *language)[-2:])
    for name in "finished", "unfinished":
        out = ws.average_checkpoints(run, last=2).save(tmp_path / name)
        assert_close(tiny.loaded(out).state_dict(), expected)
        assert (out / "tokenizer.json").exists()
        shutil.rmtree(run / "model", ignore_errors=True)
    state = run / "checkpoints/step-00000003/state.json"
    state.write_text(state.read_text().replace('"0"', '"1"'))
    with pytest.raises(InputError, match=r"state\.json is damaged"):
        ws.load(state.parent)


def test_our_own_lora_run_is_averaged_finished_or_not(language, tmp_path):
    def products(model):
        return {
            f"{name}.weight": layer.weight + layer.get_delta_weight("default")
            for name, layer in model.named_modules()
            if hasattr(layer, "base_layer")
        }

    run, (model, task) = tmp_path / "run", language
    states = train(run, model | {"lora": {"rank": 2}}, task, products)
    expected = tiny.tensors_in(model["path"]) | moving_average(states, 0.5)
    for _ in range(2):
        assert_close(ws.average_checkpoints(run, ema=0.5).state_dict(), expected)
        shutil.rmtree(run / "model", ignore_errors=True)


def test_a_head_of_its_own_is_averaged_too(tmp_path):
    model = {"type": "encoder", "backbone": {"type": "mlp", "sizes": [4, 3]}, "features": 3}
    data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.arange(8) % 2)
    expected = mean(train(tmp_path / "run", model, {"type": "classification", "data": data}))
    out = ws.average_checkpoints(tmp_path / "run").save(tmp_path / "out")
    found = {
        f"{part}.{name}": x
        for part, file in {"backbone": "model", "head": "head"}.items()
        for name, x in load_file(out / f"{file}.safetensors").items()
    }
    assert_close(found, expected)
