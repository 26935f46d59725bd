"""Build the one extension. Each instruction set's file gets its own compiler flags."""

import copy
import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, PlatformError

PACKAGE = Path("qnn")
ISA = "qnn/kernels/isa"
# A fused multiply-add that the compiler chose would change bytes from one CPU to the next.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
# Left alone, GCC packs a tile's pointers into the vector registers that its sums need.
AVX2 = ["-mavx2", "-mfma", "-fno-tree-slp-vectorize"]
AVX512 = [*AVX2, "-mavx512bw", "-mavx512vl"]
# GCC's first scheduling pass hoists loads until the sums spill. Clang ignores the flag.
NEON = ["-fno-schedule-insns", "-Wno-ignored-optimization-argument"]
# By the macro that the compiler defines for its target. The machine's name would mislead in a
# cross build, and on a 32-bit system with a 64-bit kernel.
TILES: dict[str, dict[str, list[str]]] = {
    "__x86_64__": {
        "avx2.c": AVX2,
        "avxvnni.c": AVX2,
        "avx512bw.c": AVX512,
        "avx512vnni.c": [*AVX512, "-mavx512vnni"],
    },
    "__AARCH64EL__": {
        "arm_common.c": NEON,
        "neon.c": NEON,
        "neondot.c": [*NEON, "-march=armv8.2-a+dotprod"],
        "neoni8mm.c": [*NEON, "-march=armv8.2-a+dotprod+i8mm"],
    },
}
# Each of these is compiled once for each width of vector, which a macro names; see isa/floats.h.
FLOAT_SOURCES = ["float_attention.c", "float_layers.c", "float_rows.c"]
FLOAT_WIDTHS: dict[str, dict[str, list[str]]] = {
    "__x86_64__": {"avx2": AVX2, "avx512": AVX512},
    "__AARCH64EL__": {"neon": NEON},
}
# Windows aligns the stack to 16 bytes only, and GCC would spill wider vectors as if it were more.
# Python's headers look for MS_WIN64, which only Microsoft's compiler gets from them. Elsewhere
# Python's own flags bring -fwrapv.
WINDOWS_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-DMS_WIN64", "-fwrapv"]

if sys.platform == "darwin":
    # A universal Python would compile each file for both architectures.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        if sys.platform == "win32":  # The kernels are written in GCC's dialect of C.
            self.compiler = "mingw32"
            if not shutil.which(os.environ.get("CC", "gcc")):
                raise PlatformError("building qnn on Windows needs MinGW-w64's gcc on the PATH")

    def build_extension(self, ext: Extension) -> None:
        macros, common = self.macros(), FLAGS
        if "_WIN64" in macros:
            common = [*FLAGS, *WINDOWS_FLAGS]
            ext.sources.append(str(PACKAGE / "runtime" / "windows.c"))
            ext.extra_link_args = ["-static", "-pthread"]  # so that the wheel needs no DLL of GCC's

        def compile_one(source: str, flags: list[str], folder: str = "", **settings: Any) -> str:
            objects = os.path.join(self.build_temp, folder)
            return self.compiler.compile(
                [source], objects, extra_postargs=common + flags, **settings
            )[0]

        target = next((target for target in TILES if target in macros), "")
        tiles = {**TILES.get(target, {}), "portable.c": [], "dispatch.c": []}
        widths = {**FLOAT_WIDTHS.get(target, {}), "portable": []}
        openmp = ["-fopenmp"] if self.has_openmp() else []
        # Setuptools would compile one file at a time. Cython's takes longest, so it goes first.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            own = {"macros": ext.define_macros, "include_dirs": ext.include_dirs}
            jobs = [
                pool.submit(compile_one, source, [*openmp, "-Wno-unused-function"], **own)
                for source in ext.sources
            ]
            jobs += [pool.submit(compile_one, f"{ISA}/{name}", tiles[name]) for name in tiles]
            jobs += [
                pool.submit(compile_one, f"{ISA}/{name}", [*flags, f"-DFLOATS_{width}"], width)
                for name in FLOAT_SOURCES
                for width, flags in widths.items()
            ]
        linked = copy.copy(ext)
        linked.sources, linked.extra_objects = [], [job.result() for job in jobs]
        linked.depends = linked.extra_objects
        linked.extra_link_args = ext.extra_link_args + openmp
        super().build_extension(linked)

    def compile_probe(self, folder: str, code: str, flags: list[str]) -> str:
        source = Path(folder, "probe.c")
        source.write_text(code)
        return self.compiler.compile([str(source)], folder, extra_postargs=flags)[0]

    def macros(self) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.compile_probe(folder, "", ["-E", "-dM"])).read_text().split()

    def has_openmp(self) -> bool:
        code = "#include <omp.h>\nint main(void) { return omp_get_thread_num(); }\n"
        with tempfile.TemporaryDirectory() as folder:
            try:
                probe = self.compile_probe(folder, code, ["-fopenmp"])
                self.compiler.link_executable([probe], "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP: qnn will run on one thread")
                return False
        return True


extension = Extension(
    "qnn._kernels",
    ["qnn/_kernels.pyx"],
    include_dirs=[str(PACKAGE), np.get_include()],
    define_macros=[
        (name, "NPY_2_0_API_VERSION") for name in ("NPY_NO_DEPRECATED_API", "NPY_TARGET_VERSION")
    ],
    depends=sorted(str(path) for path in PACKAGE.rglob("*.[ch]")),
)
setup(ext_modules=cythonize([extension], build_dir="build"), cmdclass={"build_ext": BuildKernels})
