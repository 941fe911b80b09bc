"""Prints the path of a Python that can run titanlite, after setting one up if there is none.

The "active" Python is the one that runs this script. It is never changed, and it is used if it has
every package that titanlite needs. Otherwise the packages go into a virtual environment in the
checkout, which borrows the active Python's torch. If that Python has no torch, the build that fits
the machine's GPU and driver is installed. $UV_TORCH_BACKEND, such as cu126, chooses another.

This script runs before anything is installed, so it can count only on the standard library.
"""

import argparse
import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTED_VERSIONS = ROOT / "scripts" / "tested-versions.txt"
BORROWED = "borrowed-packages.pth"
# PyPI's torch is built for CUDA 13, which needs this NVIDIA driver and this compute capability.
PYPI_DRIVER, PYPI_CAPABILITY = 580, 7.5
ROCM_TOOLS = "/opt/rocm/bin"  # ROCm's installer does not always put them on the PATH.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="optional dependencies: test, lint")
    parser.add_argument("--no-install", action="store_true", help="fail rather than install")
    parser.add_argument("--check", action="store_true", help="only test if this Python is ready")
    args = parser.parse_args()
    if args.check:
        sys.exit(not has_requirements(args.extras))
    venv = choose_venv()
    in_venv = Path(sys.prefix).resolve() == venv.resolve()
    if not in_venv and has_requirements(args.extras):
        print(sys.executable)
        return
    if not is_ready(venv, args.extras):
        if args.no_install:
            sys.exit(f"error: titanlite is not set up. Run this first: python3 {__file__}")
        venv.mkdir(exist_ok=True)
        # Ranks that start together take turns, and all but the first find the work done.
        with (venv / "set-up.lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not is_ready(venv, args.extras):
                install(venv, args.extras)
    print(venv / "bin" / "python")


def has_requirements(extras):
    try:
        from importlib.metadata import version

        import tomli
        from packaging.requirements import Requirement

        project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
        optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
        return all(
            needed.specifier.contains(version(needed.name), prereleases=True)
            for needed in map(Requirement, project["dependencies"] + optional)
            if not needed.marker or needed.marker.evaluate()
        )
    except ImportError:  # `version` raises this too, for a package that is not installed.
        return False


def borrowed_packages():
    """The text of a .pth file that lets a virtual environment import the active Python's packages.

    They come after the environment's own. The text is empty if there is no torch to borrow.
    """
    torch = find_spec("torch")
    if not (torch and torch.origin) or Path(sys.prefix).resolve().parent == ROOT:
        return ""
    folders = dict.fromkeys([str(Path(torch.origin).parent.parent), *site.getsitepackages()])
    return "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)


def choose_venv():
    """`.venv`, or a second environment if `.venv` has a different torch from the active Python."""
    if Path(sys.prefix).resolve().parent == ROOT:
        return Path(sys.prefix)
    venv, wanted = ROOT / ".venv", borrowed_packages()
    present = "".join(path.read_text() for path in packages(venv, BORROWED))
    if wanted and wanted != present and (present or packages(venv, "torch")):
        return ROOT / f".venv-{zlib.crc32(wanted.encode()):08x}"
    return venv


def packages(venv, pattern):
    return list(venv.glob(f"lib/python*/site-packages/{pattern}"))


def half_installed(venv):
    """Packages whose installation was interrupted. An installer writes the INSTALLER file last."""
    return [info for info in packages(venv, "*.dist-info") if not (info / "INSTALLER").exists()]


def is_ready(venv, extras):
    python = venv / "bin" / "python"
    if not python.exists() or half_installed(venv) or not packages(venv, "titanlite-*.dist-info"):
        return False
    return subprocess.call([str(python), __file__, "--check", *extras]) == 0


def install(venv, extras):
    """Adds what is missing and keeps what is there, so it also finishes an interrupted set-up."""
    print(f"Setting up {venv}. This happens once.", file=sys.stderr)
    python = venv / "bin" / "python"
    for info in half_installed(venv):
        shutil.rmtree(info)
    if not (python.exists() and packages(venv, "pip-*.dist-info")):
        if sys.version_info < (3, 10):  # noqa: UP036
            sys.exit(f"error: {sys.executable} is older than Python 3.10. Put a newer one on PATH.")
        for link in venv.glob("bin/python*"):  # They may point to a Python that was removed.
            link.unlink()
        run(sys.executable, "-m", "venv", venv)
    if borrowed_packages():
        for folder in venv.glob("lib/python*/site-packages"):
            (folder / BORROWED).write_text(borrowed_packages())
    os.environ["PATH"] += os.pathsep + ROCM_TOOLS
    torch = installed_torch(python)
    if torch and (borrowed_packages() or torch.split("+")[0] != tested_torch()):
        versions = [f"torch=={torch}"]  # With this pin, pip fails rather than replace it.
    else:
        versions = ["--constraint", TESTED_VERSIONS]
        if backend := torch_backend():
            install_torch(python, backend)
    project = f"{ROOT}[{','.join(extras)}]" if extras else ROOT
    run(python, "-m", "pip", "install", "--editable", project, *versions)


def torch_backend():
    """The value for uv's `--torch-backend`, or None where pip's own choice of torch is right."""
    if backend := os.environ.get("UV_TORCH_BACKEND"):
        return backend
    listing = output_of("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv")
    if gpus := re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)$", listing, re.MULTILINE):
        if any(float(capability) < PYPI_CAPABILITY for _, capability in gpus):
            return "cu126"  # uv looks only at the driver, and later builds have dropped these GPUs.
        return None if int(gpus[0][0]) >= PYPI_DRIVER else "auto"
    if re.search(r"^gfx(?!000)", output_of("rocm_agent_enumerator"), re.MULTILINE):  # 000 is a CPU.
        return "auto"
    return None


def install_torch(python, backend):
    """uv knows which of PyTorch's own package indexes has the build for each driver and GPU."""
    run(python, "-m", "pip", "install", "uv", "--constraint", TESTED_VERSIONS)
    uv = [python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend", backend]
    run(*uv, "torch", "--constraint", TESTED_VERSIONS)
    if backend == "auto" and installed_torch(python).endswith("+cpu"):
        print(
            f"warning: no build of torch {tested_torch()} supports this GPU and driver, so the one "
            f"for CPUs was installed. Update the driver, delete {python.parent.parent} and run "
            "this again.",
            file=sys.stderr,
        )


def installed_torch(python):
    """The version of the torch that `python` sees, or an empty string."""
    ask = "from importlib.metadata import version; print(version('torch'))"
    return output_of(python, "-c", ask).strip()


def output_of(*command):
    """What the command prints, or an empty string if it is not installed."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout


def tested_torch():
    return TESTED_VERSIONS.read_text().partition("\ntorch==")[2].split()[0]


def run(*command):
    words = [os.fspath(word) for word in command]
    if subprocess.call(words, stdout=sys.stderr):
        sys.exit(f"error: set-up failed at `{' '.join(words)}`. Fix the above and run it again.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run the same command to finish it.")
