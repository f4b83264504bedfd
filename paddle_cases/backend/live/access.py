"""Reads and sets the state of a user's Paddle optimizer, for `save_portable` and its load."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle.optimizer import SGD, Adam, AdamW, Momentum

from sameloss.common.arrays import Array
from sameloss.common.errors import UsageError, require
from sameloss.common.state.dtypes import HALVES, dtype_of
from sameloss.common.state.slots import ACCUMULATORS, NO_COUNT, POWERS, powers_after, steps_of
from sameloss.paddle_cases.backend.live import models, optimizers, tensors
from sameloss.suite.live.handover import places
from sameloss.suite.live.pieces import padded

KINDS = {SGD: "SGD", Momentum: "SGD with momentum", Adam: "Adam", AdamW: "AdamW"}
NAMES = ACCUMULATORS | {"max_exp_avg_sq": "moment2_max"}
# The counts that each optimizer was given. Its powers of beta forget them once they underflow.
_LOADED_STEPS: WeakKeyDictionary[Any, dict[str, int]] = WeakKeyDictionary()


def access(optimizer: Any) -> "Access":
    *wrappers, inner = optimizers.chain(optimizer)
    for each in (*wrappers, inner):
        name = type(each).__name__
        require(
            type(each) in models.SHARDERS or "Shard" not in name,
            f"{name} is sharded in a way that a hand-over does not carry",
        )
    # Not `isinstance`: a subclass may give the slots another meaning.
    if type(inner) not in KINDS:
        raise UsageError(
            "the optimizer of a Paddle model must be SGD, Momentum, Adam or AdamW of "
            f"paddle.optimizer, not {type(inner).__module__}.{type(inner).__name__}"
        )
    require(
        not getattr(inner, "_use_lowprecision_moment", False),
        "with use_lowprecision_moment, AdamW's powers of beta are too coarse to hold a step count",
    )
    return Access(inner)


class Access:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.kind = optimizer, KINDS[type(optimizer)]
        self._is_adam = isinstance(optimizer, Adam | AdamW)
        groups = [each for each in optimizer._param_groups if isinstance(each, dict)]
        self._places = places([group["params"] for group in groups] or [optimizer._param_groups])
        self._groups = {_name(each): group for group in groups for each in group["params"]}
        # `set_state_dict` keeps what it is given aside until the next step, as NAME_moment1_0.
        waiting = optimizer._accumulators_holder.items()
        self._waiting = {key.rpartition("_")[0]: each for key, each in waiting}

    def slot_types(self, parameter: Any) -> dict[str, str]:
        dtype = dtype_of(parameter)
        if dtype in HALVES and (self._is_adam or self.wants_master(parameter)):
            dtype = "float32"
        if self._is_adam:
            amsgrad = ["max_exp_avg_sq"] if getattr(self.optimizer, "_amsgrad", False) else []
            return dict.fromkeys(["exp_avg", "exp_avg_sq", *amsgrad], dtype)
        return {"momentum": dtype} if isinstance(self.optimizer, Momentum) else {}

    def place(self, parameter: Any) -> tuple[int, int] | None:
        return self._places.get(id(parameter))

    def betas(self, parameter: Any) -> tuple[float, ...]:
        if not self._is_adam:
            return ()
        settings = self.optimizer._default_dict | self._groups.get(_name(parameter), {})
        return tuple(np.asarray(settings[name]).item() for name in ("beta1", "beta2"))

    def slots(self, parameter: Any) -> dict[str, Any]:
        names = self.slot_types(parameter)
        found = {name: self._accumulator(parameter, NAMES[name]) for name in names}
        return {name: each for name, each in found.items() if each is not None}

    def steps(self, parameter: Any) -> int | None:
        held = [self._accumulator(parameter, name) for name in POWERS]
        if held[0] is None:
            return None
        powers, betas = tuple(each.item() for each in held), self.betas(parameter)
        dtype = dtype_of(held[0])
        loaded = _LOADED_STEPS.get(self.optimizer, {}).get(parameter.name)
        if loaded is not None and powers == powers_after(loaded, betas, dtype):
            return loaded
        steps = steps_of(powers, betas, dtype)
        require(
            steps != NO_COUNT,
            f"no step count gives the powers {powers} of the betas {betas}, which the optimizer "
            f"has for {parameter.name}: were the betas changed during training?",
        )
        return steps

    def restore(self, parameter: Any, slots: Mapping[str, Array], steps: int | None) -> None:
        if slots or self.slots(parameter):
            self._allocate(parameter)
        for name, tensor in self.slots(parameter).items():
            values = slots[name] if slots else np.zeros_like(tensors.read(tensor))
            tensors.assign(tensor, padded(values, tuple(tensor.shape)))
        if self._is_adam and self.slots(parameter):
            dtype = self.slot_types(parameter)["exp_avg"]
            powers = powers_after(steps or 0, self.betas(parameter), dtype)
            for name, power in zip(POWERS, powers, strict=True):
                tensors.assign(self._accumulator(parameter, name), np.array([power], dtype))
            _LOADED_STEPS.setdefault(self.optimizer, {})[parameter.name] = steps or 0

    def wants_master(self, parameter: Any) -> bool:
        return bool(self.optimizer._multi_precision) and dtype_of(parameter) in HALVES

    def master(self, parameter: Any) -> Any:
        # Stages 2 and 3 make masters even for an optimizer that never updates them.
        masters = self.optimizer._master_weights if self.wants_master(parameter) else {}
        return masters.get(optimizers.stepped_name(parameter))

    def restore_master(self, parameter: Any, values: Array) -> None:
        with paddle.no_grad():
            master = self.optimizer._create_master_weight(_stepped(parameter))
        tensors.assign(master, padded(values, tuple(master.shape)))

    def _allocate(self, parameter: Any) -> None:
        """Create the state as the first step would, but drop what `set_state_dict` left for it."""
        names = (*NAMES.values(), *POWERS)
        replaced = {id(self._accumulator(parameter, name)) for name in names}
        waiting, self.optimizer._accumulators_holder = self.optimizer._accumulators_holder, {}
        block = paddle.base.default_main_program().global_block()
        self.optimizer._create_accumulators(block, [_stepped(parameter)])
        self.optimizer._accumulators_holder = {
            key: each for key, each in waiting.items() if id(each) not in replaced
        }

    def _accumulator(self, parameter: Any, name: str) -> Any:
        master = self.master(parameter)
        owner = optimizers.stepped_name(parameter) if master is None else master.name
        if self.optimizer._name is not None:
            name = f"{self.optimizer._name}_{name}"
        live = self.optimizer._accumulators.get(name, {}).get(owner)
        return self._waiting.get(f"{owner}_{name}") if live is None else live


def _name(parameter: Any) -> str:
    return str(parameter.name).removeprefix("slice@")


def _stepped(parameter: Any) -> Any:
    """Stage 3 steps on a slice, which gets its name only in an update."""
    if not hasattr(parameter, "fw_storage"):
        return parameter
    own = parameter.fw_storage.detach()
    own.name = optimizers.stepped_name(parameter)
    return own
