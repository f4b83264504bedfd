"""Compares a run that was handed over with the one that went on where it began.

The bound is measured. The original runs again from its start, and at the step of the hand-over
each weight is moved by one unit in the last place. What that changes is what rounding alone does
in this trainer. Those runs load nothing, so a fault in the load cannot widen their bound.
"""

from collections import defaultdict

import numpy as np
from ports.run import fp32

from sameloss.common.checkpoint import portable_model

SAVE_AT, LAST = 3, 6
NUDGES = 3
# The other framework rounds differently in every operation, and a nudge only in one.
FACTOR = 10
# Each new term of Adam's moments differs by this share: see the finding adam_rounds_beta_first.
BETAS = {"exp_avg": 0.9, "exp_avg_sq": 0.999}
BETA_ROUNDING = {kind: abs(fp32(beta) - beta) / (1 - beta) for kind, beta in BETAS.items()}
COUNT = "num_batches_tracked"


def tensors_in(folder):
    """The tensors by kind and name."""
    found = defaultdict(dict)
    about, contents = portable_model.read(folder)
    for key, tensor in contents.tensors.items():
        kind, _, name = key.partition("/")
        if kind == "optimizer":
            name, _, kind = name.rpartition("/")
        elif name.endswith(("running_mean", "running_var", COUNT)):
            name, _, kind = name.rpartition(".")
        if name not in about.tied:
            found[kind][name] = tensor.read()
    return dict(found)


def norm(arrays):
    return float(np.sqrt(sum(np.square(each, dtype=np.float64).sum() for each in arrays)))


class Original:
    """Trains what `start` builds, and saves it on the way to `self.saved`."""

    def __init__(self, start, folder, last=LAST):
        self.saved, self._end, self._last = folder / "saved", folder / "end", last
        run = start()
        run.train(1, SAVE_AT)
        run.save(self.saved)
        self.expected = self._finish(run)
        nudged = []
        for seed in range(NUDGES):
            run = start()
            run.train(1, SAVE_AT)
            run.nudge(seed)
            nudged.append(self._gaps(self._finish(run)))
        # A nudge may leave a number as it was, which shows only that it moved by under one unit.
        unit = max(
            np.finfo(each.dtype).eps
            for each in self.expected["parameters"].values()
            if each.dtype.kind == "f"
        )
        self.bounds = {}
        for kind in nudged[0]:
            size = norm(self.expected[kind].values())
            rounding = max(unit * size, *(gaps[kind] for gaps in nudged))
            self.bounds[kind] = FACTOR * rounding + BETA_ROUNDING.get(kind, 0) * size

    def hand_to(self, run, fault=None):
        run.load(self.saved)
        if fault:
            getattr(run, fault)()
        return self._finish(run)

    def shares(self, found):
        """Each gap as a share of its bound. Above 1 fails."""
        return {kind: gap / self.bounds[kind] for kind, gap in self._gaps(found).items()}

    def with_own_variance(self, found, sizes, origin):
        """Undo the other framework's rule for the running variance, over `sizes` values a layer."""
        before, variances = tensors_in(self.saved)["running_var"], {}
        for name, values in found["running_var"].items():
            kept = before[name].astype(np.float64) * fp32(0.9) ** (LAST - SAVE_AT)
            unbias = sizes[name] / (sizes[name] - 1)
            variances[name] = kept + (values - kept) * (unbias if origin == "torch" else 1 / unbias)
        return found | {"running_var": variances}

    def _finish(self, run):
        losses = np.array(run.train(SAVE_AT + 1, self._last))
        run.save(self._end)
        run.close()
        return {"losses": {"": losses}, **tensors_in(self._end)}

    def _gaps(self, found):
        """The Euclidean distance over all tensors of each kind. Only Torch counts batches."""
        assert found.keys() - {COUNT} == self.expected.keys() - {COUNT}
        return {
            kind: norm(
                each.astype(np.float64) - found[kind][name] for name, each in tensors.items()
            )
            for kind, tensors in self.expected.items()
            if kind != COUNT
        }
