"""Merge methods. Each is whole-tensor maths made of shared steps."""

from weightsmith.config.registry import Registry
from weightsmith.merging.methods.method import Method

METHODS = Registry[type[Method]](
    "merge method",
    {
        name: f"{__name__}.{place}"
        for name, place in {
            "linear": "averages:Linear",
            "task_arithmetic": "task_vectors:TaskArithmetic",
            "ties": "task_vectors:Ties",
            "dare_linear": "task_vectors:DareLinear",
            "dare_ties": "task_vectors:DareTies",
            "slerp": "spherical:Slerp",
        }.items()
    },
)
