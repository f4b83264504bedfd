"""Builds the optimizer and the learning-rate scheduler, and clips gradients by the global norm."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.overrides import TorchFunctionMode

from sameloss.common.models.decoder import EMBEDDING
from sameloss.common.models.table import Parameter
from sameloss.common.recording.state import optimizer_key
from sameloss.common.spec.recipe import Optimizer, Recipe, Schedule
from sameloss.torch_cases.backend.live.optimizers import parameters, state_or_zeros, unwrap
from sameloss.torch_cases.backend.live.tensors import local
from sameloss.torch_cases.backend.training import low_precision, workarounds
from sameloss.torch_cases.backend.training.model import parameters_of
from sameloss.torch_cases.backend.training.parallel import Parallel
from sameloss.torch_cases.backend.training.tensor_parallel import whole

SETTINGS = ("weight_decay", "betas", "eps", "momentum")
IMPLEMENTATIONS = {
    "default": {},
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


class Lamb(optim.Optimizer):
    """LAMB, which Torch lacks. The norm of a DTensor covers the whole tensor, as LAMB needs."""

    def __init__(
        self, groups: Iterable[Any], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def step(self, closure: None = None) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    self._update(weight, self.state[weight], group)

    @staticmethod
    def _update(weight: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        if not state:
            state.update({slot: torch.zeros_like(weight) for slot in ("exp_avg", "exp_avg_sq")})
            state["step"] = torch.zeros(())
        (beta1, beta2), step = group["betas"], float(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2**step)
        change = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        trust = whole(weight.norm()) / whole(change.norm()) if group["weight_decay"] else 1.0
        weight.sub_(change, alpha=group["lr"] * float(trust))


def table_rows(stage: nn.Module, recipe: Recipe) -> dict[Tensor, Parameter]:
    """Each parameter's row in its family's table. A flat parameter of FSDP1 has none of its own."""
    return {
        parameter: recipe.parameters.get(name) or Parameter(name, tuple(parameter.shape))
        for name, parameter in parameters_of(stage).items()
    }


def build_optimizers(
    stage: nn.Module, recipe: Recipe, zero_group: dist.ProcessGroup | None = None
) -> list[optim.Optimizer]:
    """A stage's optimizers. Muon takes only matrices, and has an AdamW beside it for the rest."""
    spec, by_kind = recipe.optimizer, defaultdict[str, Any](lambda: defaultdict(list))
    for parameter, row in table_rows(stage, recipe).items():
        if row.trains:
            kind = "adamw" if spec.kind == "muon" and not row.is_linear else spec.kind
            by_kind[kind][spec.decay(row)].append(parameter)
    optimizers = []
    for kind, by_decay in sorted(by_kind.items()):
        own = replace(spec, kind=kind)
        groups = [
            {"params": parameters, "weight_decay": decay}
            for decay in sorted(by_decay)
            for parameters in workarounds.apart_by_type(by_decay[decay], own)
        ]
        build, options = _class_and_options(own)
        if zero_group:
            options = {"optimizer_class": build, "process_group": zero_group, **options}
            build = ZeroRedundancyOptimizer
        optimizers.append(build(groups, lr=recipe.schedule.rate, **options))
    return optimizers


def _class_and_options(spec: Optimizer) -> tuple[Any, dict[str, Any]]:
    how, adam = IMPLEMENTATIONS[spec.implementation], {"betas": spec.betas, "eps": spec.epsilon}
    if spec.kind == "sgd":
        return optim.SGD, {"momentum": spec.momentum, **how}
    if spec.kind == "lamb":
        return Lamb, adam
    if spec.kind == "muon":
        return optim.Muon, {}
    if spec.state_bits == 8:
        return low_precision.adamw_8bit(), adam
    return {"adam": optim.Adam, "adamw": optim.AdamW}[spec.kind], adam | how


def allocate_state(stage: nn.Module, optimizer: optim.Optimizer, recipe: Recipe) -> None:
    rows, inner = table_rows(stage, recipe), unwrap(optimizer) or optimizer
    for parameter in parameters(inner):
        if state := state_or_zeros(inner, parameter, rows[parameter], recipe.optimizer):
            inner.state[parameter] = state


class KernelWatch(TorchFunctionMode):
    """Tells from the operations of an optimizer's step which implementation it is."""

    implementation = "loop"

    def __torch_function__(
        self, function: Any, _types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name.startswith("_fused_"):
            self.implementation = "fused"
        elif name.startswith("_foreach_") and self.implementation == "loop":
            self.implementation = "foreach"
        return function(*arguments, **options or {})


def settings(stages: list[nn.Module], optimizers: list[optim.Optimizer]) -> dict[str, object]:
    """Each parameter's hyperparameters, which a checkpoint holds along with the moments."""
    names = {
        parameter: name for stage in stages for name, parameter in parameters_of(stage).items()
    }
    return {
        optimizer_key(names[parameter], "settings"): {s: group[s] for s in SETTINGS if s in group}
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def build_scheduler(optimizer: optim.Optimizer, spec: Schedule, done: int = 0) -> Any:
    for group in optimizer.param_groups:
        # torchao's optimizers keep their rate as a tensor, and refuse a number.
        group["lr"] = torch.tensor(spec.rate) if torch.is_tensor(group["lr"]) else spec.rate
        group["initial_lr"] = spec.rate
    if spec.kind == "piecewise":
        scheduler = lr_scheduler.MultiStepLR(optimizer, [spec.after], spec.factor)
    elif spec.kind == "step":
        scheduler = lr_scheduler.StepLR(optimizer, spec.after, spec.factor)
    else:
        warm_up = lr_scheduler.LinearLR(optimizer, 1 / (spec.after + 1), total_iters=spec.after)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, spec.total - spec.after)
        scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [spec.after])
    optimizer._opt_called = True  # otherwise the scheduler warns when it steps first
    for _ in range(done):
        scheduler.step()
    return scheduler


def load_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    own = copy.deepcopy(saved)
    # All groups have one rate, but their number differs between stages and between layouts.
    for part in (own, *own.get("_schedulers", ())):
        for key in part.keys() & {"base_lrs", "_last_lr"}:
            part[key] = part[key][:1] * len(scheduler.optimizer.param_groups)
    scheduler.load_state_dict(own)


def squared_norm(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    """The square of their joint norm. Torch takes the norm of one mesh's tensors at a time."""
    square, by_mesh = torch.zeros((), device=device), defaultdict(list)
    for gradient in gradients:
        by_mesh[getattr(gradient, "device_mesh", None)].append(gradient)
    for own in by_mesh.values():
        square += whole(nn.utils.get_total_norm(own)).square()
    return square


def clip_gradients(parallel: Parallel, limit: float) -> None:
    """Clip by the global norm over all stages, in which the tied embedding counts once."""
    counted = []
    for stage, model in zip(parallel.stages, parallel.models, strict=True):
        if hasattr(stage, "clip_grad_norm_"):  # FSDP1, which is never in a pipeline
            stage.clip_grad_norm_(limit)
            return
        for name, parameter in parameters_of(stage).items():
            if parameter.requires_grad and (name != EMBEDDING or model.is_first):
                counted.append(parameter.grad)
    square = squared_norm(counted, parallel.device)
    if parallel.layout.pp > 1:
        dist.all_reduce(square, group=parallel.mesh.get_group("pp"))
    factor = (limit / (square.sqrt() + 1e-6)).clamp(max=1)
    for stage in parallel.stages:
        for parameter in stage.parameters():
            if parameter.requires_grad:
                local(parameter.grad).mul_(factor)
