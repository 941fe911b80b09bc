"""Compiles driver.c into a `libcuda.so.1` that fits the torch of the running Python."""

import re
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

PACKAGES = Path(sysconfig.get_path("purelib"))
SOURCE = Path(__file__).with_name("driver.c")
TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc")
CUDA_CALL = re.compile(r"\b(?:__cuda|cuda(?=[A-Z])|cublas|cu(?=[A-Z])|nccl(?=[A-Z]))\w+")


def has_cuda_build():
    return (PACKAGES / "torch/lib/libtorch_cuda.so").exists()


def driver_folder():
    """The folder of the library, which is inside the environment. It is built when out of date."""
    folder = PACKAGES / "titanlite-null-gpu"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        built_from = folder / SOURCE.name
        if not built_from.exists() or built_from.read_text() != SOURCE.read_text():
            _build(folder)
            built_from.write_text(SOURCE.read_text())
    return folder


def _build(folder):
    header = next(PACKAGES.glob("nvidia/**/cuda_runtime_api.h"))
    version = re.search(r"define CUDART_VERSION\s+(\d+)", header.read_text())[1]
    triton = PACKAGES / "triton/backends/nvidia"
    written, rest, library = folder / "driver.o", folder / "rest.c", folder / "libcuda.so.1"
    options = [f"-DCUDART_VERSION={version}", f"-I{header.parent}", f"-I{triton / 'include'}"]
    _output("gcc", "-c", "-fPIC", "-O1", *options, SOURCE, "-o", written)

    # Every other call that torch imports or that Triton's launcher names returns success.
    libraries = [PACKAGES / f"torch/lib/lib{name}.so" for name in TORCH_LIBRARIES]
    used = set(CUDA_CALL.findall(_output("nm", "--dynamic", "--undefined-only", *libraries)))
    for path in triton.glob("driver.*"):
        used |= set(re.findall(r"\bcu[A-Z]\w+", path.read_text()))
    missing = used - set(_output("nm", "--defined-only", written).split())
    rest.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))

    library.unlink(missing_ok=True)  # A running process keeps the old one.
    _output("gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", written, rest, "-o", library)
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to(library.name)


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
