"""Builds a stand-in for hardware, for the frameworks that this Python has.

It prints the variables, one a line, under which the frameworks use it.
"""

import argparse
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "devices"


def installed(framework):
    return Path(importlib.util.find_spec(framework).origin).parent


def compile_once(framework, target, *arguments):
    """`target` is built again only if a source, an argument or the framework has changed."""
    command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-w", *arguments, "-o", target]
    sources = [HERE / "driver.h", *sorted(HERE.glob(f"{framework}_*.[ch]*"))]
    inputs = [command, installed(framework).stat().st_mtime, *map(Path.read_bytes, sources)]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    stamp = target.parent.parent / f"{framework}.sha256"
    if not (target.exists() and stamp.exists() and stamp.read_text() == digest):
        if not shutil.which(command[0]):
            sys.exit(f"The test device needs {command[0]}, which is not on the PATH")
        target.parent.mkdir(exist_ok=True)
        subprocess.run(command, cwd=HERE, check=True)
        stamp.write_text(digest)


def load_at_start(site, module):
    for name in ("after_import", module):
        shutil.copy(HERE / f"{name}.py", site)
    (site / "sitecustomize.py").write_text(f"import {module}\n")


def paddle_device(site):
    paddle, plug_ins = installed("paddle"), site.parent / "plug-in"
    compile_once(
        "paddle",
        plug_ins / "paddle_testdevice.so",
        *("paddle_runtime.cc", "paddle_kernels.cc", "-std=c++17", f"-I{paddle}/include"),
        *("-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL"),
        *(f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs", "-lphi_core", "-lcommon"),
    )
    load_at_start(site, "paddle_testdevice")
    # With the fallback off, a kernel that the device lacks is an error and not a trip to the CPU.
    return {"CUSTOM_DEVICE_ROOT": str(plug_ins), "FLAGS_enable_api_kernel_fallback": "0"}


def torch_device(site):
    torch, package = installed("torch"), site.parent / "extension"
    compile_once(
        "torch",
        package / "_testdevice.so",
        *("torch_extension.cc", "-std=c++20"),
        *(f"-I{torch}/include", f"-I{sysconfig.get_path('include')}"),
        *(f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    )
    for path in (package / "_testdevice.so", HERE / "torch_testdevice.py"):
        shutil.copy(path, site)
    metadata = site / "torch_testdevice-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: torch_testdevice\nVersion: 1\n")
    entry_point = "[torch.backends]\ntestdevice = torch_testdevice:register\n"
    (metadata / "entry_points.txt").write_text(entry_point)
    return {}


def plug_in_devices(site):
    variables = {"SAMELOSS_EXPECTATIONS": str(HERE / "expectations.toml")}
    for framework, add in (("torch", torch_device), ("paddle", paddle_device)):
        variables |= add(site) if importlib.util.find_spec(framework) else {}
    return variables


def cuda_defaults(site):
    load_at_start(site, "cuda_defaults")
    return {}


STAND_INS = {"testdevice": plug_in_devices, "cuda-defaults": cuda_defaults}


def build(name):
    site = BUILD / (name + os.environ.get("PYTEST_XDIST_WORKER", ""))  # each empties its own
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, **STAND_INS[name](site)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STAND_INS)
    for variable, value in build(parser.parse_args().name).items():
        print(f"{variable}={value}")
