"""Sketches a rank's weights and gradients, and passes the original's on through the store."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.fingerprints import digest
from sameloss.common.state.keys import Role
from sameloss.common.state.sketches import AT_ONCE, sketch
from sameloss.suite.check.probe import store, weights
from sameloss.suite.check.probe.outline import Outline
from sameloss.suite.check.probe.trace import BEFORE, Fit, Link, Piece, Report, TracePlan
from sameloss.suite.check.probe.weights import Share
from sameloss.suite.live.holdings import Held, Holdings
from sameloss.suite.live.protocol import MASTER, Tensors

OUTLINES, START, GRADIENT = "outlines", "start", "gradient"  # the store's folders


class Exchange:
    def __init__(self, tensors: Tensors, outline: Outline, plan: TracePlan, rank: int) -> None:
        self._tensors, self._outline, self._plan = tensors, outline, plan
        own = {name: [Link(name, "", each.shape)] for name, each in outline.tensors.items()}
        self._links = plan.links[rank] if rank < len(plan.links) else own

    def names(self, key: str) -> list[str]:
        """List the names that the trace has for a live tensor."""
        runs = self._outline.forms[key].names if key in self._outline.forms else ()
        return [link.name for name in runs for link in self._links.get(name, ())]

    def weights(self, holdings: Holdings, moment: str) -> list[Piece]:
        pieces = []
        for _, share in self._shares(holdings.weights(Role.PARAMETER, Role.BUFFER)):
            for _, link, values, held in self._linked(share):
                pieces.append(piece := _piece(moment, link, values, held))
                if self._plan.is_outline and moment == BEFORE:
                    own = values if held is None else values[held]
                    piece.is_constant = bool((own == own.flat[0]).all())
                    if self._plan.store and not piece.is_constant:
                        mark = f"{piece.cover}-{digest(piece.sketch.tobytes())}"
                        file = store.folder_of(self._plan.store, OUTLINES, link.name) / mark
                        store.leave(file, values, held)
                        piece.file = str(file)
        return pieces

    def start(self, holdings: Holdings, index: int) -> None:
        """Set the weights up for the step with that index."""
        plan = self._plan
        is_shared = plan.same_start or index > 0
        if not (is_shared or plan.perturbation):
            return
        masters = weights.grouped(h for h in holdings.slots() if h.key.slot == MASTER)
        for name, share in self._shares(holdings.weights(Role.PARAMETER, Role.BUFFER)):
            has_changed = False
            for run, link, values, held in self._linked(share) if is_shared else ():
                if (given := self._passed(f"{START}-{index}", link, values, held)) is not None:
                    share.fill(run, link, given)
                    has_changed = True
            if plan.perturbation and not share.form.is_buffer:
                share.perturb(plan.perturbation, plan.seed, plan.is_mirrored)
                has_changed = True
            if has_changed:
                share.write(masters.get(name, ()))

    def gradients(self, held: Iterable[Held], moment: str) -> dict[str, list[Piece]]:
        return {
            name: [_piece(moment, *each[1:]) for each in self._linked(share)]
            for name, share in self._shares(held)
        }

    def apply(self, held: Iterable[Held], report: Report, scale: float) -> dict[str, list[Piece]]:
        """Sketch the gradients that an optimizer is about to use, and give it the original's."""
        found: dict[str, list[Piece]] = {}
        for name, share in self._shares(held):
            has_changed, found[name] = False, []
            if scale != 1:
                share.values /= scale
            for run, link, values, marks in self._linked(share):
                found[name].append(piece := _piece("", link, values, marks))
                piece.norm = _norm(values)
                if self._plan.first:
                    continue
                given = self._passed(f"{GRADIENT}-{report.trace.index}", link, values, marks)
                if given is not None:
                    if not self._plan.perturbation:
                        report.trace.ranks[0].fits[link.name] = fit(values, given, marks)
                    share.fill(run, link, given)
                    has_changed = True
            if has_changed:
                share.values *= scale
                share.write()
        return found

    def _shares(self, held: Iterable[Held]) -> Iterator[tuple[str, Share]]:
        return weights.shares(self._tensors, self._outline.forms, held)

    def _linked(self, share: Share) -> Iterator[tuple[int, Link, Array, Array | None]]:
        for run, name in enumerate(share.form.names):
            for link in self._links.get(name, ()):
                values, held = share.linked(run, link)
                if held is None or held.any():
                    yield run, link, values, held

    def _passed(self, what: str, link: Link, values: Array, held: Array | None) -> Array | None:
        """Leave the original's values in the store, or return them from there."""
        if not link.source:
            return None
        folder = store.folder_of(self._plan.store, what, link.source)
        if self._plan.fills_store:
            store.leave(Path(folder, _cover(held)), values, held)
            return None
        return store.take(sorted(folder.glob("*")), link.shape)


def _piece(moment: str, link: Link, values: Array, held: Array | None) -> Piece:
    share = 1.0 if held is None else int(np.count_nonzero(held)) / held.size
    return Piece(moment, link.name, _cover(held), share, sketch(values))


def _cover(held: Array | None) -> str:
    return "all" if held is None else digest(np.packbits(held).tobytes())


def fit(values: Array, original: Array, held: Array | None) -> Fit:
    if held is not None:
        values, original = values[held], original[held]
    size = _norm(original)
    factor = _product(values, original) / size**2 if 0 < size < math.inf else 1.0
    return Fit(factor, _norm(values - original * factor), size)


def _norm(values: Array) -> float:
    return math.sqrt(abs(_product(values, values)))


def _product(ours: Array, theirs: Array) -> float:
    """Sum in pieces, since one long sum in float32 loses too many digits."""
    a, b = ours.reshape(-1), theirs.reshape(-1)
    pieces = (slice(start, start + AT_ONCE) for start in range(0, a.size, AT_ONCE))
    return sum(float(np.vdot(a[each], b[each]).real) for each in pieces)
