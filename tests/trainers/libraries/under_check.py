"""Run by scripts/test_trainers.sh: other libraries' trainers with no probe, sound and not."""

import json
import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples/trainers"
TORCH, PADDLE = (
    Path(os.environ["LIBRARIES"], f"trainers-{name}/bin/python") for name in ("torch", "paddle")
)


def torchrun(ranks):
    launcher = [TORCH, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    return [*launcher, "--standalone", "--local-addr", "127.0.0.1"]


TRL = [TORCH, HERE / "by_trl.py", "{dir}"]
TITAN = [*torchrun(1), HERE / "by_torchtitan.py", "{dir}"]
DEEPSPEED = [*torchrun(2), HERE / "by_deepspeed.py", "{dir}"]
PADDLEFORMERS = [PADDLE, HERE / "by_paddleformers.py", "{dir}"]
DDP = [*torchrun(3), EXAMPLES / "torch_ddp.py", "{dir}"]


@pytest.fixture
def check(command, tmp_path, monkeypatch):
    for name, value in (("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")):
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # they come with no bytecode
    for name in ("HF_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))

    def run(options, words):
        command("check", "--out", tmp_path / "out", *options.split(), "--", *words)
        (result,) = json.loads((tmp_path / "out/results.json").read_text())["results"]
        return result["status"], result["lost"], result["message"]

    return run


ROWS = {
    "trl": ("", TRL, "pass", [], "an epoch's end (before step 8)"),
    "trl without its generators": ("", [*TRL, "rng"], "fail", ["rng"], "Torch's generator"),
    "deepspeed 2": ("", [*DEEPSPEED, 2], "pass", [], "bit for bit"),
    # It pads its shards with whatever was in memory, so later steps may count as noisy.
    "deepspeed 3": ("", [*DEEPSPEED, 3], "pass", [], "Compared at the resume"),
    "deepspeed without its optimizer": (
        *("", [*DEEPSPEED, 1, "optimizer"]),
        *("fail", ["optimizer"], "at the resume"),
    ),
    "torchtitan": ("", TITAN, "pass", [], "optimizer (20)"),
    "torchtitan without its optimizer": (
        "",
        [*TITAN, "optimizer"],
        "fail",
        ["optimizer"],
        "resume",
    ),
    "paddleformers in an epoch": ("", PADDLEFORMERS, "pass", [], "Not covered: an epoch's end"),
    "paddleformers past an epoch": ("--thorough", PADDLEFORMERS, "fail", ["rng"], "at step 15"),
    "ddp on three ranks": ("", DDP, "pass", [], "Nothing was lost"),
}


@pytest.mark.parametrize(("options", "words", "status", "lost", "said"), ROWS.values(), ids=ROWS)
def test_a_library(check, options, words, status, lost, said):
    found = check(options, words)
    assert found[:2] == (status, lost), found[2]
    assert said in found[2]


# The rows of "In training libraries" in docs/findings.md: an example, its edits, and the verdict.
FINDINGS = {
    "transformers killed": ("transformers_trainer", {}, "--kill-during-save", [], "status 1"),
    "lightning's max_steps": (
        "lightning_trainer",
        {"max_epochs=EPOCHS": "max_steps=STEPS"},
        *("", ["rng", "data", "gradients"], "at step 5"),
    ),
    "lightning's generators": (
        "lightning_trainer",
        {'torch.set_rng_state(checkpoint["rng"])': "pass"},
        *("", ["rng", "data"], "at step 5"),
    ),
    "lightning in an epoch": (
        "lightning_trainer",
        {
            "save_last=True": "save_last=True, every_n_train_steps=5",
            "shuffle=True": "shuffle=False",
        },
        *("", ["data", "rng"], "at step 6"),
    ),
    "fit's shuffling": (
        "paddle_fit",
        {"sampler.set_epoch(done + epoch)": "pass"},
        *("", ["data"], "at step 5"),
    ),
}


@pytest.mark.parametrize(
    ("name", "edits", "options", "lost", "said"), FINDINGS.values(), ids=FINDINGS
)
def test_a_finding(check, tmp_path, name, edits, options, lost, said):
    source = (EXAMPLES / f"{name}.py").read_text()
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    (script := tmp_path / "train.py").write_text(source)
    found = check(options, [sys.executable, script, "{dir}"])
    assert found[:2] == ("fail", lost), found[2]
    assert said in found[2]
