"""Tasks: the data, what the model does with it, and the loss."""

from typing import Any

from weightsmith.config.registry import Registry

TASKS = Registry[Any](
    "tasks",
    "task",
    __name__,
    {
        "classification": "supervised:Classification",
        "regression": "supervised:Regression",
        "causal_lm": "language:CausalLanguageModelling",
        "seq2seq": "language:SequenceToSequence",
        "reinforcement": "reinforcement.task:Reinforcement",
    },
)
LOSSES = Registry[Any](
    "losses",
    "loss",
    __name__,
    {name: f"losses:{name}" for name in ("cross_entropy", "mse", "mae", "huber")},
    libraries={"torch": "losses:from_torch"},
    applied=2,
)
