"""Setting up on other boxes: the choice of wheels, no network, and frameworks that are too old."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import shell

from sameloss.suite.backend import backend_for

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("cuda", "capabilities", "build"),
    [
        ("13.0", "9.0 9.0", "cu130"),
        ("13.0", "7.0", "cu126"),  # cu130 has no kernels for a V100
        ("13.0", "9.0 7.0", "cu126"),
        ("12.4", "8.0", "cu126"),  # an R550 driver
        ("12.8", "12.0", "cu129"),  # cu126 has none for Blackwell
        ("13.1", "10.0 9.0", "cu130"),
        ("13.0", "7.0 12.0", None),
        ("11.8", "8.0", None),
        ("12.6", "[N/A]", None),
    ],
)
def test_wheels_suit_both_the_driver_and_the_gpus(tmp_path, cuda, capabilities, build):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\n[ $# = 0 ] && echo '| CUDA Version: {cuda} |' && exit\n"
        f"set -f; printf '%s\\n' {capabilities}\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    script = 'has_module() { false; }; environment() { echo "$@"; }; set_up'
    done = shell(script, tmp_path, PATH=path, CUDA_VISIBLE_DEVICES="0")
    if build:
        assert f"+{build} " in done.stdout
        assert f"/stable/{build}/" in done.stdout
    else:
        assert (done.returncode, done.stdout) == (2, "")
        assert f"no pinned build suits a driver for CUDA {cuda} " in done.stderr


def python_of_version(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase "$*" in *LDVERSION*) echo {version};; esac\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("driver", ["false", "echo 130"], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("version", "has_wheel"), [("3.13", 1), ("3.14", 0), ("3.13t", 0)])
def test_a_python_that_has_no_paddle_gets_torch_alone(tmp_path, driver, version, has_wheel):
    script = (
        f"has_module() {{ false; }}; driver_cuda() {{ {driver}; }}; cuda_build() {{ echo cu130; }};"
        'environment() { echo "$@"; }; set_up; echo "named: ${SAMELOSS_PADDLE_PYTHON:-none}"'
    )
    done = shell(script, tmp_path, PYTHON=python_of_version(tmp_path / "python", version))
    assert (done.returncode, " torch==" in done.stdout) == (0, True)
    assert ("paddlepaddle" in done.stdout) == has_wheel
    assert (f"no wheel for Python {version}, so only Torch's" in done.stderr) != has_wheel
    assert has_wheel or done.stdout.endswith("named: none\n")


def test_an_environment_that_exists_is_judged_by_its_own_python(tmp_path):
    python_of_version(tmp_path / ".venv/bin/python", "3.14")
    older = python_of_version(tmp_path / "python", "3.13")
    done = shell('environment() { echo "$@"; }; cpu_environment', tmp_path, PYTHON=older)
    assert "paddlepaddle" not in done.stdout
    assert f"remove {tmp_path}/.venv " in done.stderr


@pytest.mark.slow
def test_an_environment_comes_from_a_folder_of_wheels_alone(tmp_path):
    wheels = tmp_path / "my wheels"
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "-d", wheels, "pip"],
        check=True,
        timeout=600,
    )
    with zipfile.ZipFile(wheels / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('carried')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: carried\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"carried-1.dist-info/{name}", text)
    script = "environment one carried; one/bin/python -m carried"
    assert shell(script, tmp_path, SAMELOSS_WHEELS=wheels.name).stdout == "carried\n"
    lacking = shell("environment two iniconfig", tmp_path, SAMELOSS_WHEELS=wheels.name)
    assert lacking.returncode == 2
    assert "No matching distribution found for iniconfig" in lacking.stderr
    empty = shell("environment three carried", tmp_path, SAMELOSS_WHEELS="nowhere")
    assert (empty.returncode, "scripts/download_wheels.sh" in empty.stderr) == (2, True)


@pytest.mark.parametrize(
    ("framework", "version", "supported"),
    [
        ("paddle", "2.6.2", False),
        ("paddle", "3.2.1", False),
        ("paddle", "3.2.2", True),
        ("paddle", "3.10.0.dev20270101", True),
        ("paddle", "0.0.0+1a2b3c4", True),
        ("torch", "2.7.1+cu126", False),
        ("torch", "2.11.0a0+git1234567", True),
    ],
)
def test_versions_compare_by_number_and_a_development_build_is_newest(
    framework, version, supported
):
    assert backend_for(framework).supports(version) == supported


@pytest.mark.slow
@pytest.mark.parametrize("body", ["__version__ = '2.6.2'", "raise ImportError('NumPy 1 only')"])
def test_an_old_framework_gets_one_line_and_the_other_still_runs(
    command, monkeypatch, tmp_path, body
):
    (tmp_path / "paddle.py").write_text(body)
    (tmp_path / "paddlepaddle-2.6.2.dist-info").mkdir()
    (tmp_path / "paddlepaddle-2.6.2.dist-info/METADATA").write_text("Version: 2.6.2\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = ("run", "-k", "_cases.test_parity.TestParity.test_one_process", "--out", tmp_path / "out")
    status, _, error = command(*run)
    assert (status, len(error.splitlines())) == (2, 1)
    assert "paddle 2.6.2 is older than 3.2.2" in error
    assert "paddlepaddle.org.cn" in error
    status, output, _ = command(*run, "--framework", "torch")
    assert (status, output.splitlines()[-1]) == (0, "1 passed, 0 failed, 0 skipped")


@pytest.mark.slow
def test_the_gpu_script_records_that_there_is_no_gpu(tmp_path):
    done = shell('"$ROOT/scripts/test_gpu.sh" "my record"', tmp_path, CUDA_VISIBLE_DEVICES="")
    record = (tmp_path / "my record/record.txt").read_text()
    assert done.returncode == 1
    assert "no framework sees a GPU" in record
    assert record.splitlines()[-1].startswith("FAILED")


@pytest.mark.slow
def test_the_gpu_script_does_not_pass_if_it_skips_every_part(tmp_path):
    script = '"$ROOT/scripts/test_gpu.sh" --only speed,checks out'
    done = shell(script, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout.count(": SKIPPED")) == (1, 2), done.stdout
    assert "Torch sees no GPU" in (tmp_path / "out/record.txt").read_text()


def test_the_gpu_script_keeps_a_record_that_it_did_not_write(tmp_path):
    (tmp_path / "record.txt").write_text("mine")
    assert shell('"$ROOT/scripts/test_gpu.sh" .', tmp_path).returncode == 2
    assert (tmp_path / "record.txt").read_text() == "mine"


@pytest.mark.parametrize("has_torch", [True, False])
def test_paddleformers_borrows_the_paddle_that_was_chosen(tmp_path, has_torch):
    script = f"""
        has_module() {{ [[ $2 == paddle ]] || {str(has_torch).lower()}; }}
        environment() {{ echo "$ACTIVE $*"; "$ACTIVE" -m venv --without-pip "$VENVS/$1"; }}
        RUNNER=true; set_up_libraries -k x --paddle-python={sys.executable}
        own="$SAMELOSS_PADDLEFORMERS_PYTHON"  # lending to itself must not lose what it borrowed
        "$own" "$ROOT/scripts/lend_packages.py" "$VENVS/.venv-paddleformers"
        "$own" -c 'import pytest; print("borrowed", pytest.__file__)'
    """
    output = shell(script, tmp_path).stdout
    assert f"{sys.executable} .venv-paddleformers --no-deps paddleformers==" in output
    assert "paddlepaddle" not in output
    assert (" torch==" in output) != has_torch
    assert output.endswith(f"borrowed {pytest.__file__}\n")
