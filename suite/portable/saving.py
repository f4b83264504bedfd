"""`save_portable`: writes a user's model and optimizer so that either framework loads them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint import portable_model, portable_shards, store
from sameloss.common.checkpoint.manifest import Files
from sameloss.common.checkpoint.mapping.files import Given
from sameloss.common.errors import require
from sameloss.common.recording import state
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.portable import replicas
from sameloss.suite.portable.links import LinkedModel, refuse
from sameloss.suite.portable.offers import Offers
from sameloss.suite.portable.planning import Offer, Plan, Tasks


def save_portable(
    folder: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    *,
    mapping: Given = None,
) -> None:
    """Save a Torch or Paddle model, and the state of its SGD, Adam or AdamW, for either framework.

    If either is sharded, call this on every rank. `mapping` turns the model's names into the stored
    ones, as in `load_portable`. The folder is written whole or not at all, and replaces only an
    earlier save. See docs/porting.md.
    """
    _Save(folder, LinkedModel(model, optimizer, mapping)).run()


class _Save:
    """Only rank 0 runs the methods that take the results of all ranks, and only it has the plan."""

    def __init__(self, folder: str | os.PathLike[str], linked: LinkedModel) -> None:
        self.folder, self.linked, self.ranks = folder, linked, linked.ranks
        self.refusal = f"the model cannot be saved to {folder}"

    def run(self) -> None:
        linked, ranks = self.linked, self.ranks
        linked.require_no_problems(self.refusal)
        ranks.shared(lambda: linked.reader.handover.stages(linked.given.chunks), _require_stages)
        ranks.each(self._make_offers)
        linked.require_no_problems(self.refusal)
        tasks = ranks.scattered(self._offered, self._plan)
        ranks.shared(lambda: self.offers.digests(tasks.compared), self._require_equal_replicas)
        if ranks.size > 1:
            self._write_shards(tasks)
        else:
            write = partial(self._write_whole, tasks)
            replicas.write_once(linked, self.target, self.offers, write)

    def _make_offers(self) -> None:
        self.target, self.offers = Path(os.path.realpath(self.folder)), Offers(self.linked)

    def _offered(self) -> tuple[dict[str, Offer], set[str]]:
        """With the names whose state this rank would have, if they had made a step."""
        stepped = {
            names[0]
            for link in self.linked.links
            if any(each.stepped for part in link.parts for each in self.linked.held(part))
            for names in link.names
        }
        return self.offers.listed(), stepped

    def _plan(self, found: Sequence[tuple[dict[str, Offer], set[str]]]) -> list[Tasks]:
        self.plan = plan = Plan([offers for offers, _ in found], self.offers.uneven)
        with_state = _with_state(plan.outline)
        for rank, (offers, stepped) in enumerate(found):
            plan.problems += [
                f"rank {rank} has no optimizer state of {name}, although other ranks do"
                for name in sorted(stepped & with_state - _with_state(offers))
            ]
        refuse(self.refusal, plan.problems)
        return plan.tasks

    def _require_equal_replicas(self, digests: Sequence[Sequence[bytes]]) -> None:
        refuse(self.refusal, self.plan.differences(digests))

    def _about(self) -> portable_model.ModelManifest:
        links = self.linked.links
        trained = (names[0] for link in links if link.parts[0].is_trained for names in link.names)
        return portable_model.ModelManifest(
            self.linked.reader.framework,
            self.linked.optimizer,
            trained=list(dict.fromkeys(trained)),
            tied={n: names[0] for link in links for names in link.names for n in names[1:]},
            in_out=[
                link.names[0][0]
                for link in links
                if link.parts[0].transposed and link.arrangement.match.keeps_the_layer
            ],
        )

    def _write_whole(self, tasks: Tasks) -> None:
        tensors = self.offers.taken(tasks.written)
        files = (
            {key: each for key, each in tensors.items() if state.kind_of(key) is kind}
            for kind in (Kind.PARAMETERS, Kind.OPTIMIZER)
        )
        portable_model.write(self.target, self._about(), *files)

    def _write_shards(self, tasks: Tasks) -> None:
        """Rank 0 holds the hidden folder from the start, and removes it if any rank fails."""
        ranks, target = self.ranks, self.target
        with ExitStack() as writing:

            def begin(_: object) -> str:
                writing.enter_context(portable_model.writing(target))
                return portable_shards.reserve(store.aside(target), ranks.size)

            def write() -> Files:
                tensors = self.offers.taken(tasks.written)
                files = portable_shards.write(store.aside(target), token, ranks.rank, tensors)
                portable_model.require_unchanged(target, slice(ranks.rank, None, ranks.size))
                return files

            def commit(files: Sequence[Files]) -> None:
                about = replace(self._about(), files=dict(chain(*(f.items() for f in files))))
                portable_model.write_manifest(store.aside(target), about, self.plan.outline)
                writing.close()

            token = ranks.shared(lambda: None, begin)
            ranks.shared(write, commit)


def _with_state(keys: Iterable[str]) -> set[str]:
    own = (key for key in keys if state.kind_of(key) is Kind.OPTIMIZER)
    return {key.partition("/")[2].rpartition("/")[0] for key in own}


def _require_stages(found: Sequence[set[tuple[int, int]]]) -> None:
    stages = set(chain(*found))
    for count in {count for _, count in stages}:
        lacking = [index for index in range(count) if (index, count) not in stages]
        require(
            not lacking,
            f"the model is part of a pipeline of {count} stages, and lacks stage "
            f"{abridged(lacking, 4)}: on every rank, pass the schedule or all the rank's stages",
        )
