"""Which kinds of state a checkpoint has, and its step, as far as the names tell."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from sameloss.common.checkpoint.formats.contents import Contents, Inert, StoredTensor
from sameloss.common.state.keys import Kind

WORDS = {
    Kind.PARAMETERS: "weights",
    Kind.OPTIMIZER: "optimizer",
    Kind.SCHEDULER: "scheduler",
    Kind.RNG: "generators",
    Kind.SCALER: "scaler",
}
# A kind goes by what its state must hold. A setting, such as `lr_scheduler_type`, is not state.
_SCHEDULER = re.compile(r"(^|[./])(last_epoch|last_batch_iteration)(@rank\d+)?$")
_SCALER = re.compile(r"(^|[./])(_growth_tracker|incr_count|last_overflow_iter|good_steps)$")
GENERATOR = re.compile(r"(?<![a-z])(rng|random_\w*states?|manual_seed)(?![a-z])", re.I)
_SLOTS = re.compile(
    r"(?<![a-z])(exp_avg|momentum_buffer|square_avg|moment[12]|velocity_0|beta[12]_pow)"
    r"|(^|[./])state\.\d+\."
)
_OPTIMIZER = re.compile(
    rf"(?<![a-z])(optim|opt[./]|pdopt|master_weight|fp32_master)|{_SLOTS.pattern}"
)
_BOOKKEEPING = re.compile(
    r"(^|[./])(callbacks|loops|training_args|train_state|dataloader|scaler|scheduler|lr_schedulers?"
    r"|hyper_parameters|LR_Scheduler)[./]"
)
_STEP = re.compile(r"(^|[./])(global_steps?|step|steps|iteration|iter_num)$")


@dataclass(frozen=True)
class Summary:
    kinds: dict[str, list[str]]  # the names of each kind's entries, by its word
    parameters: int  # with the buffers, which a file does not tell from them
    dtypes: dict[str, int]  # the number of tensors
    step: int | None
    step_from: str | None


def summarise(contents: Contents) -> Summary:
    kinds: dict[str, list[str]] = {word: [] for word in WORDS.values()}
    for name in (*contents.tensors, *contents.values):
        if kind := kind_of(name, contents):
            kinds[WORDS[kind]].append(name)
    # Tied weights are one array under two names.
    weights = {contents.tensors[n].shards: contents.tensors[n].size for n in kinds["weights"]}
    for name in kinds["weights"]:
        if _is_second_copy(name, contents):
            weights.pop(contents.tensors[name].shards, None)
    dtypes = Counter(each.dtype for each in contents.tensors.values())
    return Summary(kinds, sum(weights.values()), dict(dtypes.most_common()), *_step(contents))


def _is_second_copy(name: str, contents: Contents) -> bool:
    """A trainer may save its model twice: in its ranks' files, and gathered."""
    folder, _, own = name.rpartition("/")
    other = contents.tensors.get(own) if folder.rpartition("/")[2] == "model" else None
    return other is not None and other.shape == contents.tensors[name].shape


def has_weights(contents: Contents) -> bool:
    return any(kind_of(name, contents) is Kind.PARAMETERS for name in contents.tensors)


def may_be_weight(name: str) -> bool:
    """Whether a tensor of this name may be a weight. `opt.decoder.weight` may, for one."""
    return not (_SLOTS.search(name) or GENERATOR.search(name) or _SCALER.search(name))


def kind_of(name: str, contents: Contents) -> Kind | None:
    tensor, value = contents.tensors.get(name), contents.values.get(name)
    if _SCHEDULER.search(name):
        return Kind.SCHEDULER
    if _SCALER.search(name):
        return Kind.SCALER
    is_bits = "int" in tensor.dtype if tensor else isinstance(value, list | Inert) and value
    is_own = tensor and tensor.dtype == "uint8" and "generator" in name
    if is_bits and not _BOOKKEEPING.match(name) and (GENERATOR.search(name) or is_own):
        return Kind.RNG
    if not tensor:  # plain SGD has only its groups
        return Kind.OPTIMIZER if re.search(r"param_groups\..*\blr$", name) else None
    if _OPTIMIZER.search(name) or (name.endswith(".w_0") and name[:-4] in contents.tensors):
        return Kind.OPTIMIZER
    return None if _BOOKKEEPING.search(name) or GENERATOR.search(name) else Kind.PARAMETERS


def _step(contents: Contents) -> tuple[int | None, str | None]:
    """A trainer's own count comes first, and an optimizer's last."""

    def rank(name: str) -> tuple[bool, ...] | tuple[int, ...]:
        is_main = "global_step" in name or name == "manifest/step"
        return not is_main, bool(_OPTIMIZER.search(name)), name.count("."), len(name)

    names = (name for name in (*contents.values, *contents.tensors) if _STEP.search(name))
    for name in sorted(names, key=rank):
        # accelerate keeps its place within an accumulation under this name.
        if not GENERATOR.search(name) and not name.startswith("training_args"):
            count = (
                contents.values.get(name)
                if name in contents.values
                else _item(contents.tensors[name])
            )
            if isinstance(count, int | float) and (isinstance(count, int) or math.isfinite(count)):
                return int(count), name
    return None, None


def _item(tensor: StoredTensor) -> object:
    is_count = tensor.size == 1 and tensor.dtype in ("float32", "float64", "int32", "int64")
    return tensor.read().item() if is_count else None
