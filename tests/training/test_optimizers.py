import functools
import itertools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import runs
import weightsmith as ws


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2.0)


def ours(block, total):
    schedule, rates = (
        ws.build(
            "schedulers", block, optimizer=(own := sgd()), total_steps=total, steps_per_epoch=4
        ),
        [],
    )
    for step in range(total):
        schedule.set_step(step)
        rates.append(own.param_groups[0]["lr"])
    return rates


def theirs(make, total):
    scheduler, rates = make(own := sgd()), []
    for _ in range(total):
        rates.append(own.param_groups[0]["lr"])
        own.step()
        scheduler.step()
    return pytest.approx(rates, abs=1e-12)


@given(st.integers(0, 6), st.integers(7, 30))
def test_schedules_agree_with_transformers_and_torch(warmup, total):
    for block, name, options in [
        ({"type": "constant"}, "constant_with_warmup", {}),
        ({"type": "linear"}, "linear", {}),
        ({"type": "cosine"}, "cosine", {}),
        (
            {"type": "polynomial", "power": 3, "final": 0.1},
            "polynomial",
            {"power": 3, "lr_end": 0.2},
        ),
    ]:
        expected = theirs(
            functools.partial(
                transformers.get_scheduler,
                name,
                num_warmup_steps=warmup,
                num_training_steps=total,
                scheduler_specific_kwargs=options,
            ),
            total,
        )
        assert ours({**block, "warmup_steps": warmup}, total) == expected
    of_torch = torch.optim.lr_scheduler
    assert ours("one_cycle", total) == theirs(lambda x: of_torch.OneCycleLR(x, 2.0, total), total)
    stairs = {"type": "multi_step", "milestones": [warmup + 1, 9]}
    assert ours(stairs, total) == theirs(
        lambda x: of_torch.MultiStepLR(x, stairs["milestones"]), total
    )


def test_epochs_count_for_the_warm_up_and_the_interval():
    assert ours({"type": "constant", "warmup_epochs": 0.5}, 4) == [0, 1, 2, 2]
    block = {"type": "ExponentialLR", "gamma": 0.5, "interval": "epoch", "warmup_steps": 2}
    assert ours(block, 11) == [0, 1, 2, 2, 2, 2, 1, 1, 1, 1, 0.5]


def test_torch_schedulers_nest():
    parts = [{"type": "ConstantLR", "factor": 0.25}, {"type": "ExponentialLR", "gamma": 0.5}]
    assert ours({"type": "SequentialLR", "schedulers": parts, "milestones": [2]}, 4) == [
        0.5,
        0.5,
        2,
        1,
    ]


def test_groups_by_pattern_with_frozen_parts():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    groups = [
        {"match": "0.*", "frozen": True},
        {"match": ["*.bias"], "weight_decay": "0", "lr": 0.5},
    ]
    optimizer = ws.build("optimizers", {"type": "AdamW", "lr": 0.1, "groups": groups}, model=model)
    names = {x: name for name, x in model.named_parameters()}
    assert [
        ([names[x] for x in g["params"]], g["lr"], g["weight_decay"])
        for g in optimizer.param_groups
    ] == [
        (["1.weight", "2.weight"], 0.1, 0.01),
        (["1.bias", "2.bias"], 0.5, 0),
    ]
    assert not any(x.requires_grad for x in model[0].parameters())
    own = [{"params": model[1].parameters(), "lr": 3}]
    assert ws.build("optimizers", "sgd", params=own).param_groups[0]["lr"] == 3


def test_several_optimizers_each_with_a_scheduler(tmp_path):
    optimizers = {
        "body": {"type": "sgd", "lr": 0.6},
        "head": {"type": "adam", "lr": 0.1, "match": "3.*", "scheduler": "constant"},
    }
    run = runs.train(tmp_path, optimizer=None, optimizers=optimizers, scheduler="linear")
    lines = runs.lines(tmp_path)
    assert [line["train/lr/body"] for line in lines] == pytest.approx(
        [0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    )
    assert {line["train/lr/head"] for line in lines} == {0.1}
    assert set(run.optimizers["head"].state) == set(run.model[3].parameters())


def test_lookahead_goes_half_way_back():
    block = {"type": "sgd", "lr": 1, "wrappers": [{"type": "lookahead", "every_steps": 2}]}
    optimizer, path = ws.build("optimizers", block, params=[x := nn.Parameter(torch.zeros(()))]), []
    for _ in range(4):
        x.grad = -torch.ones(())
        optimizer.step()
        path.append(x.item())
    assert path == [1, 1, 2, 2]


def test_lbfgs_finds_the_least_squares_solution(tmp_path):
    inputs, targets = runs.points().tensors[0], runs.points(48).tensors[0][:24, :2]
    run = runs.train(
        tmp_path,
        "loaders.train={batch_size: 24, micro_batch_size: 10}",
        model=nn.Linear(4, 2, bias=False),
        task=ws.Regression(torch.utils.data.TensorDataset(inputs, targets)),
        optimizer={"type": "lbfgs"},
    )
    solution = torch.linalg.lstsq(inputs, targets).solution
    torch.testing.assert_close(run.model.weight.T, solution, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"groups": [{"match": "0.wieght"}]}, "matches no parameter.*Did you mean '0.weight'"),
        ({"groups": [{"match": "*", "lrr": 1}]}, "Did you mean 'lr'"),
        ({"groups": [{"match": "*", "frozen": True}]}, "no parameters to train"),
        ({"match": "0.*"}, "No optimizer takes 3.weight, 3.bias"),
        (sgd(), "none of the model's parameters"),
    ],
)
def test_refusals(optimizer, message, tmp_path):
    with pytest.raises(ws.InputError, match=message):
        runs.train(tmp_path, optimizer=optimizer)


@given(st.lists(st.integers(1, 9), min_size=3, max_size=7), st.integers(1, 3))
def test_allocation_policies_against_every_split(costs, stages):
    layers = [nn.Embedding(cost, 1) for cost in costs]

    def largest(ends):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *ends]))

    even, balanced = (
        ws.build("allocation_policies", x)(layers, stages) for x in ("uniform", "by_parameters")
    )
    assert (len(even), sum(even), len(balanced), sum(balanced)) == (stages, len(costs)) * 2
    assert max(even) - min(even) <= 1 <= min(balanced)
    timed = ws.build("allocation_policies", "by_time")
    assert timed([nn.Identity()] * len(costs), stages, [x / 1000 for x in costs]) == balanced
    cuts = itertools.combinations(range(1, len(costs)), stages - 1)
    assert largest(itertools.accumulate(balanced)) == min(largest([*c, len(costs)]) for c in cuts)
