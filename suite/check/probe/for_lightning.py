"""The probe as a callback of Lightning's `Trainer`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

# The library is published under two names, and a trainer takes only its own kind of callback.
_imported = sys.modules.keys()  # noqa: TID251
if "pytorch_lightning" in _imported and "lightning.pytorch" not in _imported:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["Callback", "Probe"]


class Probe(Callback):
    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._before = 0
        self._losses: list[Any] = []
        self._batches: list[Any] = []

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._before = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._losses += [] if loss is None else [loss]
        self._batches.append(batch)
        if trainer.global_step == self._before:  # gradients are still accumulating
            return
        losses, batches = self._losses, self._batches
        self._losses, self._batches = [], []
        self._step(
            trainer.global_step,
            sum(losses) if losses else None,  # each is already scaled for gradient accumulation
            model=module,
            optimizer=trainer.optimizers,
            scheduler=[config.scheduler for config in trainer.lr_scheduler_configs],
            batch=batches,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )
