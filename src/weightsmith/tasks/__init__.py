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
        "causal_lm": "causal:CausalLanguageModelling",
        "agreement": "agreement:AgreementWithExpert",
        "preference": "preference:Preference",
        "seq2seq": "seq2seq:SequenceToSequence",
        "segmentation": "dense:Segmentation",
        "depth": "dense:Depth",
        "surface_normals": "dense:SurfaceNormals",
        "lm_eval": "outside:LmEval",
        "reinforcement": "reinforcement.task:Reinforcement",
    },
    keys="outside:TaskKeys",
)
METRICS = Registry[Any](
    "metrics",
    "metric",
    __name__,
    {
        name: f"metrics:{name}"
        for name in (
            *("accuracy", "f1", "binary_f1", "matthews"),
            *("mae", "mse", "pearson", "spearman", "perplexity", "preference_accuracy"),
            *("miou", "pixel_accuracy", "depth_error", "relative_depth_error", "angle_error"),
        )
    }
    | {
        "exact_match": "text_metrics:ExactMatch",
        "normalized_match": "text_metrics:NormalizedMatch",
        "last_number_match": "text_metrics:LastNumberMatch",
        "token_f1": "text_metrics:TokenF1",
        "rouge_l": "text_metrics:RougeL",
        "chrf": "text_metrics:Chrf",
        "choice_accuracy": "multiple_choice:ChoiceAccuracy",
        "agreement": "agreement_metrics:agreement",
        "answer_agreement": "agreement_metrics:answer_agreement",
    },
    keys="metrics:MetricKeys",
    given=("row",),
    applied=2,
)
LOSSES = Registry[Any](
    "losses",
    "loss",
    __name__,
    {name: f"losses:{name}" for name in ("cross_entropy", "mse", "mae", "huber")},
    libraries={"torch": "losses:from_torch"},
    applied=2,
)
