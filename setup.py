"""Builds the C kernels. Without a compiler the package installs all the same, and uses NumPy."""

from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("src/weightsmith/weights/kernels/c")

setup(
    ext_modules=[
        Extension(
            "weightsmith.weights.kernels._native",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            # Contracting a*b+c into one instruction would make results depend on the processor.
            extra_compile_args=[
                "-O3",
                "-g0",
                "-std=gnu11",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-trapping-math",
            ],
            libraries=["m"],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
