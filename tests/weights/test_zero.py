"""DeepSpeed's layouts, written here with torch's own operations. DeepSpeed is no dependency."""

import shutil
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import pad

import damaging
import weightsmith as ws
from weightsmith.diagnostics.errors import InputError, WeightsmithNote, WeightsmithWarning

RANKS = 3
SHAPES = [{"embed.weight": (11, 7), "a.weight": (5, 7)}, {"a.bias": (5,), "gain": ()}]
FROZEN = {"frozen.weight": torch.arange(35.0).reshape(7, 5).bfloat16()}
BUFFERS = {"mask": torch.ones(3), "count": torch.tensor(4)}
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
PART = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
WHOLE = "mp_rank_00_model_states.pt"


def shares(tensor, multiple=RANKS):
    flat = tensor.flatten()
    return [part.clone() for part in pad(flat, (0, -len(flat) % multiple)).chunk(RANKS)]


def save(root, stage, gap=0, tag="global_step7", **changes):
    """Return the model's state. `gap` is the padding after each parameter, up to stage 2."""
    folder = root / tag
    folder.mkdir(parents=True)
    (root / "latest").write_text(tag)
    groups = [{name: torch.randn(shape) for name, shape in group.items()} for group in SHAPES]
    trained = groups[0] | groups[1]
    module = {name: x.bfloat16() for name, x in trained.items()} | FROZEN
    if stage == 3:
        module = {name: torch.empty(0) for name in module}
    module["head.weight"] = module["embed.weight"]
    state = {
        "module": OrderedDict(BUFFERS | module),
        "buffer_names": list(BUFFERS),
        "param_shapes": [OrderedDict((n, x.shape) for n, x in own.items()) for own in groups],
        "shared_params": {"head.weight": "embed.weight"},
        "frozen_param_shapes": {name: x.shape for name, x in FROZEN.items()},
        "global_steps": 7,
    }
    for rank in range(RANKS):
        if stage == 3:
            flats = [torch.cat([shares(x)[rank] for x in own.values()]) for own in groups]
            optimizer = {"fp32_flat_groups": flats, "partition_count": RANKS}
            fragments = {name: shares(x)[rank] for name, x in FROZEN.items()}
            torch.save(state | {"frozen_param_fragments": fragments} | changes, folder / PART(rank))
        else:
            flats = [torch.cat([pad(x.flatten(), (0, gap)) for x in g.values()]) for g in groups]
            optimizer = {
                "single_partition_of_fp32_groups": [shares(x, 2 * RANKS)[rank] for x in flats],
                "partition_count": [RANKS] * len(groups),
                "param_alignment_paddings": [[gap] * len(own) for own in groups] if gap else None,
            }
            torch.save(state | changes, folder / WHOLE)
        torch.save({"optimizer_state_dict": optimizer}, folder / OPTIMIZER(rank))
    return trained | FROZEN | BUFFERS | {"head.weight": trained["embed.weight"]}


@pytest.mark.parametrize(("stage", "gap"), [(2, 0), (2, 3), (3, 0)])
def test_the_weights_are_the_optimizers_in_float32(tmp_path, stage, gap):
    older = save(tmp_path, stage, gap, tag="global_step10")
    latest = save(tmp_path, stage, gap)
    for folder, expected in (tmp_path, latest), (tmp_path / "global_step10", older):
        model = ws.load(folder)
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
        assert model.ties == {"head.weight": "embed.weight"}


def test_an_early_version_lists_neither_ties_nor_frozen_parameters(tmp_path):
    expected = save(tmp_path, 2, shared_params=None, frozen_param_shapes=None)
    torch.testing.assert_close(ws.load(tmp_path).state_dict(), expected, rtol=0, atol=0)


def test_parameters_that_stage_3_left_out_are_mentioned(tmp_path):
    expected = save(tmp_path, 3, frozen_param_shapes=None, frozen_param_fragments=None)
    with pytest.warns(WeightsmithWarning, match="no values for frozen.weight"):
        assert set(ws.load(tmp_path)) == set(expected) - set(FROZEN)


def test_without_the_optimizer_only_stage_2_has_weights(tmp_path):
    expected = save(tmp_path / "2", 2)
    save(tmp_path / "3", 3)
    for file in tmp_path.rglob("*optim_states.pt"):
        file.unlink()
    with pytest.warns(WeightsmithNote, match="rounded weights"):
        assert torch.equal(ws.load(tmp_path / "2")["a.bias"].torch(), expected["a.bias"].bfloat16())
    with pytest.raises(InputError, match=r"lacks its optim_states\.pt"):
        ws.load(tmp_path / "3")


@pytest.mark.parametrize(
    ("stage", "file"), [(2, OPTIMIZER(2)), (2, WHOLE), (3, OPTIMIZER(0)), (3, PART(2))]
)
def test_a_cut_or_missing_file_is_named(tmp_path, stage, file):
    save(tmp_path, stage)
    path = tmp_path / "global_step7" / file
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=f"{file} is cut short"):
        ws.load(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=f"lacks {file}"):
        ws.load(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_shapes_that_the_vectors_do_not_fill_are_refused(tmp_path, stage):
    save(tmp_path, stage, param_shapes=[{"embed.weight": (11, 7)}, SHAPES[1]])
    with pytest.raises(InputError, match=f"{OPTIMIZER(0)} does not fit"):
        ws.load(tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(tmp_path, other, message):
    save(tmp_path, 2)
    shutil.copy(tmp_path / "global_step7" / WHOLE, tmp_path / "global_step7" / other)
    with pytest.raises(InputError, match=message):
        ws.load(tmp_path)


def test_one_ranks_file_and_a_stale_latest_are_refused(tmp_path):
    save(tmp_path, 3)
    with pytest.raises(InputError, match="only one rank's shard"):
        ws.load(tmp_path / "global_step7" / PART(0))
    (tmp_path / "latest").write_text("global_step8")
    with pytest.raises(InputError, match=r"names 'global_step8'.*: global_step7"):
        ws.load(tmp_path)


@pytest.mark.parametrize(
    ("stage", "file"), [(2, OPTIMIZER(0)), (2, WHOLE), (3, OPTIMIZER(1)), (3, PART(0))]
)
def test_damaged_bytes_are_read_or_refused(tmp_path, stage, file):
    save(tmp_path, stage, gap=1)
    path = tmp_path / "global_step7" / file
    sound, refusals = path.read_bytes(), []

    @settings(max_examples=50, derandomize=True, deadline=None)
    @given(damaging.edits)
    def check(edits):
        path.write_bytes(damaging.edited(sound, edits))
        refusals.append(damaging.is_refused(tmp_path))

    check()
    assert any(refusals)
