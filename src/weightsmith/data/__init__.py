"""Data: where samples come from, their order, and how they become batches."""

from typing import Any

from weightsmith.config.registry import Registry

DATASETS = Registry[Any](
    "datasets",
    "data set",
    __name__,
    {
        "files": "sources.files:files",
        "image_folder": "sources.images:image_folder",
        "paired_folders": "sources.images:paired_folders",
        "huggingface": "sources.huggingface:huggingface",
        "digits": "sources.digits:digits",
        "splits": "splits:splits",
    },
)
TRANSFORMS = Registry[Any](
    "transforms",
    "transform",
    __name__,
    {
        name: f"transforms:{name}"
        for name in (
            "gaussian_noise",
            "flatten",
            "to_tensor",
            "normalize",
            "grayscale",
            "resize",
            "center_crop",
            "random_crop",
            "random_resized_crop",
            "random_horizontal_flip",
            "random_vertical_flip",
            "random_rotation",
            "color_jitter",
            "rotate",
            "shift",
        )
    },
    libraries={"torchvision": "transforms:from_torchvision"},
    applied=1,
)
SAMPLERS = Registry[Any](
    "samplers",
    "sampler",
    __name__,
    {"balanced": "order:balanced", "rank_share": "order:rank_share"},
    libraries={"torch": "order:from_torch"},
    given=("dataset", "data_source"),
)
COLLATORS = Registry[Any](
    "collators",
    "collator",
    __name__,
    {name: f"collation:{name}" for name in ("pad", "stack", "concatenate")},
    applied=1,
)
WORKER_SETUPS = Registry[Any]("worker_setups", "worker set-up", __name__, {}, applied=1)
