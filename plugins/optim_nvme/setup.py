"""Compiles the Adam kernel into the package as a plain C library, or leaves it out if there is no compiler."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

KERNEL = Extension(
    "zcore_optim_nvme.libadam",
    sources=["csrc/adam.c", "csrc/avx2.c", "csrc/portable.c", "csrc/small.c", "csrc/small_avx2.c"],
    depends=["csrc/arithmetic.h", "csrc/convert.h", "csrc/lanes.h", "csrc/small.h", "csrc/update.h"],
    # These follow CFLAGS and so overrule it. Without contraction, every CPU computes the same bits.
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-fvisibility=hidden",
        "-fno-fast-math",
        "-fno-math-errno",
        "-ffp-contract=off",
    ],
)


class BuildLibrary(build_ext):
    """Builds the kernel as a plain shared library, or leaves it out if it cannot be built."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def run(self) -> None:
        # A library from an earlier build would be shipped, or loaded, as if this build had made it.
        filename = self.get_ext_filename(KERNEL.name)
        Path(self.build_lib, filename).unlink(missing_ok=True)
        if self.inplace:
            Path(filename).unlink(missing_ok=True)
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            self.warn(f"the Adam kernel was not compiled, so torch's fused Adam will be used: {error}")
            self.extensions = []


class WheelForAnyPython(bdist_wheel):
    """The library is loaded with ctypes, so one wheel suits every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(ext_modules=[KERNEL], cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython})
