"""The probe as a callback of Transformers' `Trainer`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from sameloss.common.errors import UsageError

__all__ = ["Probe", "TrainerCallback"]


class Probe(TrainerCallback):
    """Reports each step. It wraps `training_step`, as a callback gets neither loss nor batch."""

    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._trainer: Any = None
        self._losses: list[Any] = []
        self._batches: list[Any] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = _calling_trainer()
        if trainer is self._trainer:
            return
        self._trainer, training_step = trainer, trainer.training_step

        def listening(model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            # A copy, since computing the loss may pop the labels.
            self._batches.append(dict(inputs) if isinstance(inputs, Mapping) else inputs)
            self._losses.append(training_step(model, inputs, *rest, **named))
            return self._losses[-1]

        trainer.training_step = listening

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, losses, batches = self._trainer, self._losses, self._batches
        self._losses, self._batches = [], []
        self._step(
            state.global_step,
            sum(losses),  # each is already scaled for gradient accumulation
            model=trainer.model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            batch=batches,
            scaler=getattr(trainer.accelerator, "scaler", None),
        )


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise UsageError("probe.transformers_callback() works only in a transformers.Trainer")
