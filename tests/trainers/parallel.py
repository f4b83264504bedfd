"""The checks of ports on several ranks, with their right verdicts."""

import shlex

from trainers.catalogue import PADDLE, TORCH, Check
from trainers.parallel_bugs import BUGS

WARM = {
    "torch": f"{TORCH},torch.distributed.fsdp,torch.distributed.pipelining",
    "paddle": PADDLE,
}


def arguments(bug, port, *more, steps=4):
    """`more` goes to both commands."""
    against = shlex.join([*port, *more])
    return [*bug.options, "--steps", str(steps), "--against", against, "--", *bug.reference, *more]


def twins():
    """Return one bug for each right layout, by that layout's name."""
    return {f"{bug.framework} {bug.layout} {bug.model}": bug for bug in BUGS}


CHECKS = [
    *(
        Check(f"port with {bug.id}", arguments(bug, bug.port), "fail", warm=WARM[bug.framework])
        for bug in BUGS
    ),
    *(
        Check(f"port in {name}", arguments(bug, bug.twin), "pass", warm=WARM[bug.framework])
        for name, bug in twins().items()
    ),
]
