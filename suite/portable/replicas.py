"""Saves a whole model in a job of several ranks, of which one or all may call `save_portable`.

A collective would hang if only one calls. So they meet in the process group's store. The first to
come writes. The others wait for it, and then verify that they would have written the same.
"""

import json
import os
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path

from sameloss.common.checkpoint import manifest, portable_model
from sameloss.common.errors import CheckpointError, require
from sameloss.suite.portable.offers import Offers
from sameloss.suite.portable.ranks import Ranks

_CALLS: Counter[str] = Counter()


def write_once(job: Ranks, target: Path, offers: Offers, write: Callable[[], None]) -> None:
    if not job.exchange or (store := job.exchange.store()) is None:
        write()
        return
    # The store may outlive a restart. The step tells saves apart if a rank has missed some.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    save = manifest.digest([restart, str(target), max(offers.steps, default=None)])
    _CALLS[save] += 1
    digest = offers.digest()
    for turn in count():
        key = f"sameloss/{save}/{_CALLS[save]}/{turn}"
        if store.add(f"{key}/callers", 1) == 1:
            outcome = {"rank": job.rank, "digest": digest, "error": "it was interrupted"}
            try:
                write()
                outcome |= {"error": None, "saved": portable_model.identity(target)}
                return
            except Exception as error:
                outcome["error"] = str(error)
                raise
            finally:
                store.set(key, json.dumps(outcome))
        first = json.loads(store.get(key))
        if first["error"] is not None:
            raise CheckpointError(f"on rank {first['rank']}: {first['error']}")
        if first["saved"] == portable_model.identity(target):  # or this host has its own folder
            require(
                first["digest"] == digest,
                f"rank {first['rank']} has saved other tensors to {target} than rank {job.rank} "
                "has, so that save is not the whole model. If each rank has a part of the model, "
                "pass that part in a list: [model]",
            )
            return
