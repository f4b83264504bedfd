"""Builds the test device for one framework, against the headers that this Python has installed.

    python tests/devices/build.py torch|paddle FOLDER

It prints the variables, one a line, with which the framework finds the device.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent


def compile_once(target, installed, sources, *options):
    """`target` is built again only if a source, an option or the framework has changed."""
    command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-w", *sources, *options]
    inputs = [path.read_bytes() for path in sorted([*HERE.glob("*.cc"), *HERE.glob("*.h")])]
    inputs.append(repr([command, installed.stat().st_mtime]).encode())
    stamp = target.parent.parent / f"{target.stem}.{hashlib.sha256(b''.join(inputs)).hexdigest()}"
    if not (stamp.exists() and target.exists()):
        for stale in stamp.parent.glob(f"{target.stem}.*"):
            stale.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*command, "-o", target], cwd=HERE, check=True)
        stamp.touch()


def for_paddle(installed, folder):
    compile_once(
        folder / "plug-in/paddle_testdevice.so",
        installed,
        ["paddle_runtime.cc", "paddle_kernels.cc"],
        *("-std=c++17", "-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL"),
        f"-I{installed}/include",
        *(f"-L{installed}/libs", f"-Wl,-rpath,{installed}/libs", "-lphi_core", "-lcommon"),
    )
    # With the fallback off, a kernel that the device lacks is an error and not a trip to the CPU.
    return {"CUSTOM_DEVICE_ROOT": folder / "plug-in", "FLAGS_enable_api_kernel_fallback": 0}


def for_torch(installed, folder):
    site = folder / "site"
    compile_once(
        site / "_testdevice.so",
        installed,
        ["torch_extension.cc"],
        *("-std=c++20", f"-I{installed}/include", f"-I{sysconfig.get_path('include')}"),
        *(f"-L{installed}/lib", f"-Wl,-rpath,{installed}/lib"),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    )
    shutil.copy(HERE / "torch_testdevice.py", site)
    metadata = site / "torch_testdevice-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: torch_testdevice\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[torch.backends]\ntestdevice = torch_testdevice:register\n"
    )
    return {"PYTHONPATH": site}


def build(framework, folder):
    installed = Path(importlib.util.find_spec(framework).origin).parent
    return {"torch": for_torch, "paddle": for_paddle}[framework](installed, Path(folder).resolve())


if __name__ == "__main__":
    for name, value in build(*sys.argv[1:]).items():
        print(f"{name}={value}")
