"""Builds the native runner's kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("rollserve/engine/runners/native/csrc")

setup(
    ext_modules=[
        Extension(
            "rollserve.engine.runners.native._kernels",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # Contraction is off so that a sum rounds the same way in every tile shape; kernels fuse explicitly.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-g0",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-wrapv",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # Without a compiler the package still installs, and serves on the torch runner.
        )
    ],
    include_package_data=False,  # MANIFEST.in adds the C sources, which belong in the sdist only
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
