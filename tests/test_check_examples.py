"""Every example passes, with no probe. So do the callbacks, for the libraries that have one."""

import importlib.util
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PADDLE_DISTRI_BACKEND": "gloo",
    "PYTHONPATH": str(ROOT),
}


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def example(name):
    return [str(ROOT / f"examples/trainers/{name}.py"), "{dir}"]


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, "--standalone", "--local-addr", "127.0.0.1", *example("torch_ddp")]


def passes(out, *words, warm=""):
    arguments = ["--out", str(out), *words]
    start = ["-m", "sameloss", "check", *arguments]
    if warm:  # for libraries that take much longer to import than to train with
        start = ["tests/trainers/warm_check.py", warm, json.dumps([arguments])]
    ran = subprocess.run(
        [sys.executable, *start],
        cwd=ROOT,
        env={**os.environ, **ENVIRONMENT, "TMPDIR": str(out)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    (result,) = json.loads((out / "results.json").read_text())["results"]
    assert result["status"] == "pass", result["message"]
    assert result["gaps"][0]["steps"] == list(range(5, 12))
    return result


@pytest.mark.parametrize(
    ("name", "warm"),
    [
        pytest.param("torch_plain", "torch,torch._dynamo", marks=needs("torch")),
        pytest.param("paddle_plain", "paddle", marks=needs("paddle")),
        pytest.param("paddle_fit", "paddle", marks=needs("paddle")),
        pytest.param("accelerate_loop", "accelerate,torch._dynamo", marks=needs("accelerate")),
        pytest.param(
            "transformers_trainer",
            "transformers.trainer,transformers.models.gpt2.modeling_gpt2",
            marks=needs("torch", "transformers", "accelerate"),
        ),
        pytest.param("lightning_trainer", "lightning", marks=needs("torch", "lightning")),
    ],
)
def test_one_process(tmp_path, name, warm):
    result = passes(tmp_path, "--", sys.executable, *example(name), warm=warm)
    assert "bit for bit" in result["message"]


@pytest.mark.parametrize(
    ("name", "warm", "old", "new"),
    [
        pytest.param(
            "transformers_trainer",
            "transformers.trainer,transformers.models.gpt2.modeling_gpt2",
            "train_dataset=texts",
            "train_dataset=texts, callbacks=[probe.transformers_callback()]",
            marks=needs("torch", "transformers", "accelerate"),
        ),
        pytest.param(
            "lightning_trainer",
            "lightning",
            "callbacks=[",
            "callbacks=[probe.lightning_callback(), ",
            marks=needs("torch", "lightning"),
        ),
    ],
)
def test_a_callback(tmp_path, name, warm, old, new):
    source = Path(example(name)[0]).read_text()
    assert old in source
    (script := tmp_path / "train.py").write_text(
        f"from sameloss import probe\n{source.replace(old, new)}"
    )
    result = passes(tmp_path, "--", sys.executable, str(script), "{dir}", warm=warm)
    assert "bit for bit" in result["message"]


@needs("torch")
def test_torchrun_and_another_world_size(tmp_path):
    result = passes(tmp_path, "--resume-with", shlex.join(torchrun(1)), "--", *torchrun(2))
    assert result["notes"] == ["The bound is 1.5e-05 of the loss, 128 times float32's epsilon."]
    assert "no tensor was compared" in result["message"]


@needs("paddle")
def test_a_fleet_pipeline(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    launcher += ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", port]
    result = passes(tmp_path, "--", *launcher, "--log_dir", "{dir}", *example("paddle_pipeline"))
    assert "bit for bit" in result["message"]
    assert not result["notes"]


@needs("torch", "paddle")
@pytest.mark.parametrize(
    ("port", "status", "told"), [("paddle", 0, "PASS"), ("careless", 1, "update of `weight`")]
)
def test_a_torch_original_against_its_paddle_port(command, tmp_path, port, status, told):
    script = [sys.executable, str(ROOT / "tests/trainers/ported.py")]
    against = ("--against", shlex.join([*script, port]))
    found, output, _ = command("check", "--out", tmp_path, *against, "--", *script, "torch")
    assert (found, told in output) == (status, True), output
