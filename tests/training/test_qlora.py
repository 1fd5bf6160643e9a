"""LoRA on a base that is held in 4 bits."""

import bitsandbytes
import peft
import pytest
import torch
import transformers

import families
import runs
import tiny
import weightsmith as ws
from weightsmith.models import holding
from weightsmith.models.holding import Placement
from weightsmith.models.model_set import ModelSet

pytestmark = pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")

QLORA = {"lora": {"rank": 2}, "quantize": "nf4"}
TASKS = {name: x | {"metrics": []} for name, x in families.writing_tasks("causal_lm").items()}


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    """The tiny model counts as large, and bitsandbytes compiles nothing."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    monkeypatch.setattr(holding, "SMALL_MODEL", 0)
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tiny.add_tokenizer(folder := tmp_path_factory.mktemp("base"))
    model = tiny.llama(num_hidden_layers=1, hidden_size=64, intermediate_size=128)
    return tiny.saved(model.bfloat16(), folder)


def loaded(base, **options):
    return transformers.LlamaForCausalLM.from_pretrained(base, dtype=torch.float32, **options)


def train(base, out, *overrides, hooks=(), **model):
    model = {"type": "causal_lm", "path": base, **QLORA, **model}
    return runs.train(
        out, "stop.max_steps=3", *overrides, model=model, task=TASKS["echo"], hooks=hooks
    )


def test_it_learns_what_peft_and_bitsandbytes_do_and_resumes(base, tmp_path):
    start, ids = {}, torch.tensor([[3, 9, 4, 17, 5, 2], [8, 8, 30, 6, 7, 2]])

    class Fixed(ws.Task):
        def forward(self, model, batch):
            return model(input_ids=ids, labels=ids).loss

        def loss(self, output, batch):
            return output

    def note(run):
        start.update({name: x.clone() for name, x in run.model.state_dict().items()})

    keys = {"model": {"type": "causal_lm", "path": base, **QLORA}}
    keys["optimizer"] = {"type": "sgd", "lr": 0.5, "momentum": 0.9}
    keys["task"] = Fixed({"train": runs.points(12)})
    runs.train(tmp_path, hooks=[runs.Call(on_train_start=note), runs.stop_at(1)], **keys)
    runs.train(tmp_path, **keys)

    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    settings = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    reference = peft.get_peft_model(loaded(base, quantization_config=four_bits), settings).train()
    for name, parameter in reference.get_base_model().named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(start[name])
    optimizer = torch.optim.SGD([x for x in reference.parameters() if x.requires_grad], 0.5, 0.9)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(reference(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    logged = [line["train/loss"] for line in runs.lines(tmp_path, "train")]
    assert logged == pytest.approx([x.item() for x in losses], rel=1e-5)
    assert logged[0] != pytest.approx(loaded(base)(ids, labels=ids).loss.item(), rel=1e-5)
    saved, expected = tiny.tensors_in(tmp_path / "model"), peft.get_peft_model_state_dict(reference)
    torch.testing.assert_close(saved, expected)

    merged = peft.PeftModel.from_pretrained(loaded(base), tmp_path / "model").merge_and_unload()
    torch.testing.assert_close(
        ws.load(tmp_path / "model").to("float32").state_dict(), dict(merged.state_dict())
    )


def test_validating_leaves_it_fit_to_train_on_a_cpu_with_bfloat16(base, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    model = train(base, tmp_path, "evaluate.every_steps=1").model
    layers = [x for x in model.modules() if isinstance(x, bitsandbytes.nn.Linear4bit)]
    assert [x.compute_dtype for x in layers] == [torch.bfloat16] * 7
    assert not any(getattr(x.weight.quant_state, "packing_format_for_cpu", 0) for x in layers)
    assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}


def test_an_experiment_trains_in_4_bits_and_merges_on_the_base(base, tmp_path):
    types = []
    note = runs.Call(
        on_train_start=lambda run: types.extend(x.dtype for x in run.model.parameters())
    )
    keys = {"base": base, "model": QLORA, "tasks": TASKS, "out": tmp_path, "quiet": True}
    training = {"stop": {"max_steps": 1}, "hooks": [note]}
    assert not ws.run(**keys, train=training, merges={"m": "task_arithmetic"}).failures
    assert types.count(torch.uint8) == 2 * 7
    assert tiny.loaded(tmp_path / "merges/m").dtype == torch.bfloat16
    with pytest.raises(ws.InputError, match="cannot follow `pretrain`"):
        ws.run(**keys, pretrain=TASKS["echo"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"lora": None}, "Add `lora`"),
        ({"lora": {"merge": True}}, "Remove `merge`"),
        ({"start_from": "."}, "Name those weights as `path`"),
        ({"options": {"device_map": "auto"}}, "options.device_map"),
        ({"quantize": "int3"}, "nf4"),
    ],
)
def test_what_cannot_work_is_refused(base, tmp_path, model, message):
    with pytest.raises(ws.InputError, match=message):
        train(base, tmp_path / "out", **model)
    assert not (tmp_path / "out").exists()


def test_so_are_other_families_and_a_split_model(base):
    placement = Placement(torch.device("cpu"), trains=True)
    with pytest.raises(ws.InputError, match="cannot be split"):
        ModelSet(base, QLORA).family(None, placement=placement._replace(is_split=True))
    with pytest.raises(ws.InputError, match="is for a causal_lm"):
        ModelSet(base, QLORA | {"type": "text_encoder"}).family(None, placement=placement)


@pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote")
def test_a_base_that_is_stored_in_4_bits_is_not_quantised_again(base, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    stored = tiny.saved(loaded(base, quantization_config=four_bits), tmp_path / "base")
    with pytest.raises(ws.InputError, match="quantised already"):
        train(stored, tmp_path / "out")
