"""What only a live run of a port can show, beyond the stored checks."""

import pytest
from trainers.catalogue import Check
from trainers.live import Checker
from trainers.parallel import WARM, laid_out

pytestmark = pytest.mark.slow
# The layout `local` never reduces its gradients.
ROWS = {
    "outside": ("one temperature", "one temperature", "skip", "also trains parameter 17, outside"),
    "local SGD": ("local", "local", "skip", "replicas step on different gradients"),
    "own buffers": ("ddp own_buffer", "ddp own_buffer", "pass", "buffers"),
    "two optimizers": ("one two_groups", "one two_optimizers", "pass", "learning rates"),
    "the second's rate": ("one two_groups", "one two_optimizers late_rate", "fail", "rate"),
    "one rank evaluates": (
        "one eval_alone",
        "ddp eval_alone eval_scale",
        "fail",
        "evaluation after step 2, in the output of `4`",
    ),
}


@pytest.fixture(scope="module")
def checker():
    pytest.importorskip("torch")
    with Checker() as running:
        yield running


@pytest.mark.parametrize("name", ROWS)
def test_the_verdict(checker, tmp_path, name):
    original, port, status, said = ROWS[name]
    check = Check(
        name,
        laid_out(original, port, steps=6 if "two" in port else 3),
        status,
        says=[said],
        warm=WARM["torch"],
    )
    check.verify(checker.run(check, tmp_path)[0])
