"""The parts of the build that pyproject.toml cannot state."""

from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildInPlaceToo(build_ext):
    """In a clone, Python imports its `shmtransport` folder before the one that pip installed."""

    def run(self):
        super().run()
        self.copy_extensions_to_source()


setup(
    cmdclass={"build_ext": BuildInPlaceToo},
    packages=find_packages(include=["shmtransport*"]) + find_packages("harness"),
    package_dir={"shmtransport": "shmtransport", "shmharness": "harness/shmharness"},
    package_data={
        "shmtransport": ["py.typed", "*.pyi", "_core/shmtransport.h", "pytorch/_tensorpipe/*"],
        "shmharness": ["**/*.toml", "**/*.json", "**/*.jinja"],
    },
    include_package_data=False,
    ext_modules=[
        Extension(
            "shmtransport._native",
            sources=sorted(glob("shmtransport/_core/**/*.c", recursive=True)),
            depends=sorted(glob("shmtransport/_core/**/*.h", recursive=True)),
            define_macros=[("_GNU_SOURCE", "1"), ("Py_LIMITED_API", "0x030b0000")],
            extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
