"""The names under which the probe records state. Each starts with its kind.

A tensor is recorded as a fingerprint, and a counter as its value. In a history, a key ends with `@`
and the rank that recorded it.
"""

from sameloss.common.recording.state import SCALE, display_name, kind_of

BATCH = "data/batch"
ELEMENTS = "data/elements"  # adds up over ranks, however the batch was split among them
RATES = "scheduler/rate"
SETTINGS = "optimizer/configuration"
STEP_COUNT, BETA_POWER = COUNTS = ("optimizer/step count", "optimizer/beta2 power")
BUFFER = "/(buffer)"


def at_rank(name: str, rank: int) -> str:
    return f"{name}@{rank}"


def name_of(key: str) -> str:
    return key.rpartition("@")[0]


def is_tensor(key: str) -> bool:
    return kind_of(key) in ("parameters", "optimizer") and name_of(key) not in (*COUNTS, SETTINGS)


def is_training(key: str) -> bool:
    """Whether a difference here means that the training already differs, not just that it may."""
    return is_tensor(key) or name_of(key) in (BATCH, RATES, SCALE, *COUNTS)


def described(key: str, ranks: int) -> str:
    name, _, rank = key.rpartition("@")
    text = display_name(name)
    if kind_of(name) == "rng":
        text = f"{name.partition('/')[2]}'s generator"
    elif name in (BATCH, ELEMENTS):
        text = "the batch"
    elif not is_tensor(key):
        text = "the " + name.replace("/", "'s ", 1)
    return f"{text} on rank {rank}" if ranks > 1 and rank else text
