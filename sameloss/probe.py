"""The line that shows `sameloss check` a step, where its hooks see none. See docs/check.md.

Outside `check` it does nothing and imports nothing, so it can stay in production code.
"""

from __future__ import annotations

import os
from typing import Any, SupportsInt

__all__ = ["lightning_callback", "step", "transformers_callback"]

_PLAN = os.environ.get("SAMELOSS_PROBE")
if _PLAN:  # for a Python that did not run the sitecustomize of `check`
    from sameloss.suite.check.probe.watcher import install

    install()


def step(
    step: SupportsInt,
    loss: object,
    *,
    model: object = None,
    optimizer: object = None,
    scheduler: object = None,
    batch: object = None,
    scaler: object = None,
    extra: object = None,
) -> None:
    """Report one update to `sameloss check`. Call it on every rank after each update.

    `step` counts updates over the whole training, across epochs and resumes. `loss` is None on a
    stage that has none. The other arguments add to what `sameloss check` finds by itself. `extra`
    is a dict of any other state, by name.
    """
    if _PLAN:
        from sameloss.suite.check.probe.recorder import record

        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        record(step, loss, batch, extra, objects)


def transformers_callback() -> Any:
    """Make a callback for `transformers.Trainer(callbacks=[...])` that reports each update."""
    from sameloss.suite.check.probe.for_transformers import Probe, TrainerCallback

    return Probe(step) if _PLAN else TrainerCallback()


def lightning_callback() -> Any:
    """Make a callback for `lightning.Trainer(callbacks=[...])` that reports each update."""
    from sameloss.suite.check.probe.for_lightning import Callback, Probe

    return Probe(step) if _PLAN else Callback()
