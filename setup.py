"""Builds the native runner's kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("rollserve/engine/runners/native/csrc")


class ParallelBuild(build_ext):
    """setuptools compiles an extension's files one by one, and each instruction set takes up to half a minute."""

    def build_extension(self, extension: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": ParallelBuild},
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
