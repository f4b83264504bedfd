"""Records live checks again: `python -m trainers.record [PATTERN...]`, with tests/ on the path.

scripts/test_trainers.sh --record runs this. Only a check that gets its right verdict is stored.
"""

import sys
import tempfile
from pathlib import Path

from recorded import store
from trainers.catalogue import GROUPS, checks
from trainers.live import Checker

HEAVY = ("parallel",)  # whole, its traces would take tens of megabytes


def main(patterns):
    known, wrong = checks(), []
    for group in GROUPS:
        names = [name for name, (own, _) in known.items() if own == group]
        chosen = [name for name in names if not patterns or any(p in name for p in patterns)]
        fresh = {}
        with Checker() as checker, tempfile.TemporaryDirectory() as folder:
            for index, name in enumerate(chosen):
                result, runs = checker.run(known[name][1], Path(folder, str(index)))
                try:
                    known[name][1].verify(result)
                    fresh[name] = store.lightened(known[name][1], runs) if group in HEAVY else runs
                except AssertionError:
                    wrong.append(name)
        if fresh:
            kept = set(names) - fresh.keys()
            old = store.Stored(store.file_of(group)) if store.file_of(group).exists() else None
            runs = fresh | {name: old[name] for name in kept if old and name in old.names}
            store.write(store.file_of(group), {n: runs[n] for n in names if n in runs}, preset=9)
    return f"Not stored, since their verdicts are wrong: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
