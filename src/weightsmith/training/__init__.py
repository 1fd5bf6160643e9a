"""Training: the loop, what it is made of, and resuming it."""

from typing import Any

from weightsmith.config.registry import Registry

OPTIMIZERS = Registry[Any](
    "optimizers",
    "optimizer",
    __name__,
    {},
    libraries={"torch": "optimizers:from_torch"},
    keys="optimizers:OptimizerKeys",
    given=("params", "model"),
)
OPTIMIZER_WRAPPERS = Registry[Any](
    "optimizer_wrappers",
    "optimizer wrapper",
    __name__,
    {"lookahead": "wrappers:Lookahead", "zero": "parallel.zero:Zero"},
    given=("optimizer", "model"),
)
SCHEDULERS = Registry[Any](
    "schedulers",
    "scheduler",
    __name__,
    {
        name: f"schedules:{name}"
        for name in ("constant", "linear", "cosine", "polynomial", "multi_step", "one_cycle")
    },
    libraries={"torch": "scheduling:from_torch"},
    keys="scheduling:SchedulerKeys",
    given=("optimizer", "step", "total"),
)
GRADIENT_HANDLERS = Registry[Any](
    "gradient_handlers",
    "gradient handler",
    __name__,
    {
        "all_reduce": "parallel.reducing:all_reduce",
        "clip_norm": "gradients:clip_norm",
        "clip_value": "gradients:clip_value",
        "skip_nonfinite": "gradients:SkipNonFinite",
    },
    applied=2,
)
HOOKS = Registry[Any]("hooks", "hook", __name__, {"early_stopping": "stopping:EarlyStopping"})
ALLOCATION_POLICIES = Registry[Any](
    "allocation_policies",
    "pipeline allocation policy",
    __name__,
    {name: f"allocation:{name}" for name in ("uniform", "by_parameters", "by_time")},
    given=("seconds",),
    applied=2,
)
