"""Run by scripts/test_formats.sh, which makes an environment for each of these."""

import os
import sys
from pathlib import Path

import pytest
from writers.checking import check_all, check_joined, write

from sameloss.common.checkpoint.inspection.opening import open_checkpoint


@pytest.mark.parametrize(
    ("script", "environment"),
    [
        ("hub", None),
        ("deepspeed", "trainers-torch"),
        ("megatron", "trainers-torch"),
        ("megatron_mixers", "trainers-torch"),
        ("torchtitan", "trainers-torch"),
        ("paddleformers", "trainers-paddle"),
        ("torch", "writers-torch-2.8.0"),
        ("torch", "writers-torch-2.11.0"),
        ("torch_ranks", "writers-torch-2.8.0"),
        ("torch_ranks", "writers-torch-2.11.0"),
        ("paddle", "writers-paddle-3.2.2"),
        ("paddle", "writers-paddle-3.3.0"),
    ],
)
def test_every_value_is_what_the_own_loader_gives(script, environment, command, tmp_path):
    python = sys.executable
    if environment:
        python = Path(os.environ["WRITERS"], environment, "bin/python")
    (out := tmp_path / "written").mkdir()
    check_all(write(python, script, out), command, tmp_path)


def test_the_joined_ranks_are_paddleformers_whole_state(tmp_path):
    python = Path(os.environ["WRITERS"], "trainers-paddle/bin/python")
    notes = sorted(write(python, "paddleformers_ranks", tmp_path).glob("*.loaded"))
    assert notes
    for note in notes:
        check_joined(note)


def test_deepspeed_is_joined_inside_trainers_and_says_what_it_cannot_join(command, tmp_path):
    python = Path(os.environ["WRITERS"], "trainers-torch/bin/python")
    (out := tmp_path / "written").mkdir()
    check_all(write(python, "deepspeed_trainers", out), command, tmp_path)
    reasons = {"pipeline": "pipeline", "experts": "experts", "tp": "model parallelism"}
    for name, reason in reasons.items():
        found = open_checkpoint(out / f"unjoined-{name}/tag")
        assert (found.errors, reason in found.unjoined_weights[0]) == ([], True)
        assert all("_states/" in each for each in found.contents.tensors)
    found = open_checkpoint(out / "unjoined-flat/tag")
    assert ("flat groups" in found.unjoined[0], found.unjoined_weights) == (True, [])
    for path in out.glob("unjoined-tp/tag/*mp_rank_01*"):
        path.unlink()
    assert "mp_rank_01_model_states.pt is missing" in command("inspect", out / "unjoined-tp")[2]
