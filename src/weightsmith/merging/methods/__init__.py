"""Merge methods. Each is whole-tensor maths made of shared steps."""

from weightsmith.config.registry import Registry
from weightsmith.merging.methods.method import Method

METHODS = Registry[type[Method]](
    "methods",
    "merge method",
    __name__,
    {
        "linear": "averages:Linear",
        "task_arithmetic": "task_vectors:TaskArithmetic",
        "ties": "task_vectors:Ties",
        "dare_linear": "task_vectors:DareLinear",
        "dare_ties": "task_vectors:DareTies",
        "breadcrumbs": "task_vectors:Breadcrumbs",
        "breadcrumbs_ties": "task_vectors:BreadcrumbsTies",
        "della": "task_vectors:Della",
        "della_linear": "task_vectors:DellaLinear",
        "slerp": "spherical:Slerp",
        "nuslerp": "spherical:NuSlerp",
        "multislerp": "spherical:MultiSlerp",
        "karcher": "spherical:Karcher",
        "model_stock": "averages:ModelStock",
        "nearswap": "selective:NearSwap",
        "arcee_fusion": "selective:ArceeFusion",
        "sce": "selective:Sce",
        "ram": "selective:Ram",
        "ramplus_tl": "selective:RamPlusTl",
        "passthrough": "averages:Passthrough",
    },
)
