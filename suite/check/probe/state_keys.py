"""The names under which state is recorded. Each starts with its kind.

A tensor is recorded as a fingerprint, and a counter as its value. In a history, a key ends with `@`
and the rank that recorded it.
"""

from sameloss.common.recording.state import SCALE, display_name, kind_of

BATCH = "data/batch"  # as the probe was given it
INPUT = "data/input"  # as the model got it
ELEMENTS = "data/elements"  # adds up over ranks, however the batch was split among them
DATA = (BATCH, INPUT, ELEMENTS)
RATES = "scheduler/rate"
SETTINGS = "optimizer/configuration"
STEP_COUNT, BETA_POWER = COUNTS = ("optimizer/step count", "optimizer/beta2 power")
MODE, FROZEN = "mode", "frozen parameters"
BUFFER = "/(buffer)"
UNSAVED = "/(non-persistent buffer)"  # its fingerprint starts with its shape and a space
OWN = "/(own)"  # ends the key of a generator object
OTHER_MODEL = ": "  # follows the variable of a model that is not the main one, such as an average


def at_rank(name: str, rank: int) -> str:
    return f"{name}@{rank}"


def name_of(key: str) -> str:
    return key.rpartition("@")[0]


def is_tensor(key: str) -> bool:
    kinds = ("parameters", "optimizer", "gradients", "extra")
    return kind_of(key) in kinds and name_of(key) not in (*COUNTS, SETTINGS)


def may_be_a_cache(key: str) -> bool:
    """Whether a right trainer may build it anew, so that it differs for a while."""
    return kind_of(key) == "parameters" and (UNSAVED in key or OTHER_MODEL in key)


def may_be_unseen(key: str) -> bool:
    """Whether one run may have found it and another not, with nothing lost."""
    is_found = kind_of(key) in ("rng", "scheduler", "scaler", "mode") or may_be_a_cache(key)
    return is_found and name_of(key) != RATES


def is_training(key: str) -> bool:
    """Whether a difference here means that the training already differs, not just that it may."""
    if is_tensor(key):
        return not may_be_a_cache(key)
    return name_of(key) in (BATCH, INPUT, RATES, SCALE, *COUNTS)


def described(key: str, ranks: int) -> str:
    name, _, rank = key.rpartition("@")
    kind, _, rest = name.partition("/")
    if name.endswith(OWN):
        text = f"the generator `{rest.removesuffix(OWN)}`"
    elif kind == "rng":
        text = f"{rest}'s generator"
    elif kind == "data":
        text = "the model's input" if name == INPUT else "the batch"
    elif kind == "gradients":
        text = f"the accumulated gradient of {rest}"
    elif kind == "extra":
        text = rest
    elif kind == "mode":
        model, _, what = rest.rpartition(OTHER_MODEL)
        text = f"the {'set of ' * (what == FROZEN)}{what}{f' of {model}' * bool(model)}"
    else:
        text = display_name(name) if is_tensor(key) else f"the {kind}'s {rest}"
    return f"{text} on rank {rank}" if ranks > 1 and rank else text
