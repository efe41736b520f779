"""A Python for 64-bit Arm that runs under QEMU, with what the kernel tests import."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
VERSION, GLIBC = "3.11", 28
FOR_TESTS = ["hypothesis", "pillow", "pytest", "pytest-asyncio", "trio"]


def make(folder: Path) -> Path:
    """It gets no Numba, so a kernel that the host has not compiled is an error."""
    for program in ("qemu-aarch64", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"{program} is needed, and is not on the PATH")
    root, python = folder / "root", folder / "python"
    if python.exists():
        return python
    conda = [f"python={VERSION}", "libstdcxx", f"sysroot_linux-aarch64=2.{GLIBC}"]
    conda += ["-y", "-q", "-p", f"{root}", "--platform", "linux-aarch64", "-c", "conda-forge"]
    glibc = {"CONDA_OVERRIDE_GLIBC": f"2.{GLIBC}"}
    subprocess.run(["micromamba", "create", *conda], env=os.environ | glibc, check=True)
    needed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC + 1))]
    pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-warn-conflicts"]
    pip += ["--only-binary=:all:"]
    pip += [f"--target={root}/lib/python{VERSION}/site-packages", f"--python-version={VERSION}"]
    pip += [f"--platform={each}_aarch64" for each in platforms]
    subprocess.run([*pip, *FOR_TESTS, *(x for x in needed if "numba" not in x)], check=True)
    # With -0 the script is `sys.executable`, so that children are emulated too.
    command = ["qemu-aarch64", "-L", f"{root}/aarch64-conda-linux-gnu/sysroot"]
    command += ["-E", f"PYTHONHOME={root}", "-0", f"{python}", f"{root}/bin/python{VERSION}"]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    return python
