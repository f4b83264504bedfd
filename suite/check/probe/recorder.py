"""What `probe.step` does under `check`: it ends a step, with what the trainer says of it."""

from collections.abc import Mapping
from typing import Any

from sameloss.common.errors import UsageError, require
from sameloss.common.state.dtypes import dtype_of
from sameloss.suite.check.probe.log import BATCH, ELEMENTS, PROBE
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.values import leaves
from sameloss.suite.check.probe.watcher import current, install


def record(
    step: Any, loss: object, batch: object, extra: object, objects: Mapping[str, object]
) -> None:
    install()  # it may have imported its framework after the probe
    number, watcher = _whole(step), current()
    require(
        not watcher.probe_is_called() or number > watcher.last_step,
        f"probe.step: step {number} came after step {watcher.last_step}. Call it once for each "
        "update, with a step that counts on across epochs",
    )
    for role, given in objects.items():
        watcher.objects.give(role, given)
    entry, values = watcher.entry, watcher.values
    entry.after, sampled = Observation(watcher.objects).extra(extra)
    entry.sampled |= sampled
    if batch is not None:
        entry.after[BATCH] = values.fingerprint(batch)
        if watcher.plan.places_shards:
            values.add_samples(entry.batch, "batch", list(leaves(batch)))
        if watcher.plan.two_commands:
            entry.after[ELEMENTS] = str(values.elements(batch))
    entry.losses = [] if (mean := values.mean(loss)) is None else [mean]
    entry.types += [dtype_of(leaf) for leaf in leaves(loss) if hasattr(leaf, "dtype")]
    watcher.end_step(PROBE, number)


def _whole(step: Any) -> int:
    try:
        if (number := int(step)) == step:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"probe.step: step must be a whole number, not {step!r}")
