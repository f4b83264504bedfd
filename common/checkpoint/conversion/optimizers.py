"""Finds the optimizers in a checkpoint, by how each framework names their state."""

import math
import re
from dataclasses import dataclass, field
from functools import partial

from sameloss.common.checkpoint.conversion.containers import container_of, shown
from sameloss.common.checkpoint.conversion.saved_model import Slots
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor, Value, scalar
from sameloss.common.checkpoint.portable_model import ANY_ADAM
from sameloss.common.errors import CheckpointError
from sameloss.common.optimizers.rule import STEP
from sameloss.common.state.slots import ACCUMULATORS, POWERS, TORCH_SLOTS

MASTER = "master"
MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
OF_LAMB = {"grad_averaging", "max_coeff"}  # settings of Apex's and DeepSpeed's
NEUTRAL = {theirs: ours for names in (TORCH_SLOTS, ACCUMULATORS) for ours, theirs in names.items()}
NEUTRAL["moment2_max"] = "max_exp_avg_sq"

_SETTING = re.compile(r"(.*?)(?<![^./])param_groups\.(.+)\.([^.]+)")
_STATE = re.compile(r"(?<![^./])state\.")
_TORCH_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")  # these are state with no groups too
_OF_A_MASTER = r"(?:_fp32_master_\d+)?"
_OWN_NAME = rf"(.+\.[wb]_\d+){_OF_A_MASTER}"
_KNOWN = r"(moment1|moment2(?:_max)?|velocity|beta._pow_acc)_\d+"
_PADDLE_SLOTS = (
    re.compile(rf"{_OWN_NAME}(?:_\w+?)??_{_KNOWN}"),  # the optimizer's name may come between
    re.compile(rf"(.+?){_OF_A_MASTER}[./_]{_KNOWN}"),
    re.compile(rf"{_OWN_NAME}_([a-z]\w*)_\d+"),
)
_MASTERS = re.compile(r"(?<![^./])master_weights?[./]$")
_FLEX_MASTER = ".w_0"


class OptimizerError(CheckpointError):
    """The optimizer's state cannot be carried. The weights can."""


@dataclass
class SavedOptimizer:
    prefix: str
    framework: str
    # The entries of its slots, by the name or the number that it has for each parameter.
    entries: dict[str, dict[str, str]] = field(default_factory=dict)
    groups: dict[str, dict[str, Value]] = field(default_factory=dict)  # the settings of each

    @property
    def label(self) -> str:
        return f"the optimizer in {shown(self.prefix)}"

    @property
    def is_numbered(self) -> bool:
        return all(map(str.isdecimal, self.entries or self.listed("params")))

    def listed(self, setting: str) -> list[str]:
        """Join a list that each group has, such as that of its parameters."""
        lists = (group.get(setting) for group in self.groups.values())
        return [str(each) for own in lists if isinstance(own, list) for each in own]

    def kind(self) -> str | None:
        """Name its rule. Raises OptimizerError for one whose state a portable model cannot hold."""
        slots = {slot for own in self.entries.values() for slot in own} - {STEP, *POWERS, MASTER}
        groups = list(self.groups.values())
        settings = {setting for group in groups for setting in group}
        is_radam = "decoupled_weight_decay" in settings and "amsgrad" not in settings
        has_moments = slots >= MOMENTS - {"max_exp_avg_sq"} or (not slots and "betas" in settings)
        if has_moments and slots <= MOMENTS and not (is_radam or settings & OF_LAMB):
            if not {"amsgrad", "decoupled_weight_decay"} <= settings:
                return ANY_ADAM
            return "AdamW" if any(g.get("decoupled_weight_decay") for g in groups) else "Adam"
        if slots <= {"momentum"} and (not groups or "dampening" in settings):
            has_momentum = slots or any(group.get("momentum") for group in groups)
            return "SGD with momentum" if has_momentum else "SGD" if groups else None
        kept = f"keeps {', '.join(sorted(slots))}, and " if slots else ""
        raise OptimizerError(f"{self.label} {kept}is no SGD, Adam or AdamW")

    def slots(self, contents: Contents) -> dict[str, Slots]:
        """Its tensors. Some optimizers count the steps of a whole group."""
        of_groups = {
            str(owner): group[STEP]
            for group in self.groups.values()
            if STEP in group and isinstance(owners := group.get("params"), list)
            for owner in owners
        }
        found: dict[str, Slots] = {}
        for owner, entries in self.entries.items():
            own = found[owner] = {
                slot: contents.tensors[name]
                for slot, name in entries.items()
                if name in contents.tensors and slot != STEP
            }
            if name := entries.get(STEP):
                own[STEP] = self._count(contents.tensors.get(name, contents.values.get(name)))
            elif owner in of_groups:
                own[STEP] = self._count(of_groups[owner])
        return found

    def _count(self, saved: StoredTensor | Value) -> StoredTensor:
        if isinstance(saved, StoredTensor) and saved.size == 1 and saved.dtype != "bfloat16":
            saved = saved.read().item()
        if not (
            isinstance(saved, int | float) and 0 <= saved < 1 << 62 and saved == math.floor(saved)
        ):
            raise OptimizerError(f"{self.label} has a count of steps that is no whole number")
        return scalar(partial(int, saved))


def find_optimizers(contents: Contents) -> list[SavedOptimizer]:
    return _torchs(contents) + _paddles(contents)


def _torchs(contents: Contents) -> list[SavedOptimizer]:
    """`state.OWNER.SLOT`, beside `param_groups.GROUP.SETTING`."""
    found: dict[str, SavedOptimizer] = {}
    for name, value in contents.values.items():
        if setting := _SETTING.fullmatch(name):
            optimizer = found.setdefault(setting[1], SavedOptimizer(setting[1], "torch"))
            optimizer.groups.setdefault(setting[2], {})[setting[3]] = value
    for name in contents.tensors:
        if name.endswith(_TORCH_SLOTS) and (starts := [m.start() for m in _STATE.finditer(name)]):
            prefix = name[: next((at for at in starts if name[:at] in found), starts[-1])]
            found.setdefault(prefix, SavedOptimizer(prefix, "torch"))
    values = (name for name, value in contents.values.items() if value is not None)
    for name in (*contents.tensors, *values):
        if start := next((m for m in _STATE.finditer(name) if name[: m.start()] in found), None):
            owner, _, slot = name[start.end() :].rpartition(".")
            if owner:
                entries = found[name[: start.start()]].entries
                entries.setdefault(owner, {})[NEUTRAL.get(slot, slot)] = name
    return list(found.values())


def _paddles(contents: Contents) -> list[SavedOptimizer]:
    """`linear_0.w_0_moment1_0`, or `NAME.moment1_0` in a distributed checkpoint."""
    found: dict[str, SavedOptimizer] = {}
    others = {}
    for name in contents.tensors:
        container = container_of(name, contents)
        key = name.removeprefix(container)
        if slot := next(filter(None, (each.fullmatch(key) for each in _PADDLE_SLOTS)), None):
            optimizer = found.setdefault(container, SavedOptimizer(container, "paddle"))
            optimizer.entries.setdefault(slot[1], {})[NEUTRAL.get(slot[2], slot[2])] = name
        else:
            others[name] = container, key
    owners = {owner: each for each in found.values() for owner in each.entries}
    own_names = set(contents.paddle_names.values())
    for name, (container, key) in others.items():
        owner = key if key in owners or key in own_names else key.removesuffix(_FLEX_MASTER)
        is_beside = owner != key and (owner in owners or container + owner in contents.tensors)
        if is_beside or _MASTERS.search(container):
            if not found:  # plain SGD has nothing but the masters
                found[container] = SavedOptimizer(container, "paddle")
            optimizer = owners.get(owner, next(iter(found.values())))
            optimizer.entries.setdefault(owner, {})[MASTER] = name
    return list(found.values())
