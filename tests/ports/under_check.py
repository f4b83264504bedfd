"""`check --against` on ResNet-50, whose sides share no name. scripts/test_ports.sh runs this."""

from trainers.catalogue import Check
from trainers.live import Checker
from trainers.ports import BOTH, arguments

COMMON = ("examples/ports/{}_resnet.py", "", "", "--same-start", "--steps", 4)
WARM = f"{BOTH},transformers.models.resnet.modeling_resnet"
CHECKS = [
    Check("stock", arguments(*COMMON), "fail", [], ["The frameworks differ here: BatchNorm"], WARM),
    Check(
        "ignored",
        arguments(*COMMON, "--ignore", "running_var"),
        "pass",
        [],
        ["modules' outputs (159)"],
        WARM,
    ),
]


def test_only_the_running_variance_differs(tmp_path):
    with Checker() as checker:
        for check in CHECKS:
            result, _ = checker.run(check, tmp_path / check.name)
            print(result.explanation)
            check.verify(result)
