"""`--ignore`: the names that the user leaves out."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from sameloss.common.state.keys import Key, Kind
from sameloss.common.wording import abridged
from sameloss.suite.check.differences import copies_of
from sameloss.suite.check.probe.log import State
from sameloss.suite.check.recording import Recording, Save, Saved

BETWEEN = r"[./: ]"
# Where steps are traced, each of these means one place, and is no pattern of names.
MODEL, RATE, EVALUATION = "model", "learning rate", "evaluation"
RESERVED = (MODEL, RATE, EVALUATION, "batch", "loss")


class Ignoring:
    """Applies `--ignore`. A pattern matches a whole name, or a run of its parts between dots,
    slashes and spaces."""

    def __init__(self, patterns: Sequence[str], reserved: Sequence[str] = ()) -> None:
        self._words = {pattern: False for pattern in patterns if pattern in reserved}  # if used
        self._expressions = {
            pattern: re.compile(
                rf"(^|{BETWEEN}){fnmatch.translate(pattern)[:-2]}($|{BETWEEN})"  # without its \Z
            )
            for pattern in patterns
            if pattern not in reserved
        }
        self._matches: dict[str, list[str]] = {}  # the patterns that each name has matched

    def __call__(self, name: str) -> bool:
        if name not in self._matches:
            self._matches[name] = [p for p, each in self._expressions.items() if each.search(name)]
        return bool(self._matches[name])

    def word(self, word: str) -> bool:
        """Whether the user has given that reserved word."""
        if word in self._words:
            self._words[word] = True
        return word in self._words

    def applied(self, run: Recording) -> Recording:
        """Return the recording without the state and the files that the patterns name."""
        left_out: set[Key] = set()

        def cut(state: State) -> State:
            left_out.update(key for key in state if self(key.path) or self(str(key)))
            return {key: value for key, value in state.items() if key not in left_out}

        entries = {
            number: {
                rank: replace(
                    entry,
                    after=cut(entry.after),
                    before=cut(entry.before),
                    left=cut(entry.left),
                    micro_batches=list(map(cut, entry.micro_batches)),
                )
                for rank, entry in ranks.items()
            }
            for number, ranks in run.entries.items()
        }
        generators = {k for step in run.steps for k in step.end if k.kind is Kind.RNG}
        is_copy = copies_of([k for k in generators if k._replace(rank=0) in left_out], run.steps)
        saves = tuple(self._cut(save, is_copy) for save in run.saves)
        first_files = frozenset(path for path in run.first_files if not self(path))
        return replace(run, entries=entries, saves=saves, first_files=first_files)

    def _cut(self, save: Save, is_copy: Callable[[str, Saved], bool]) -> Save:
        files = {
            path: {n: e for n, e in saved.items() if not (self(f"{path}: {n}") or is_copy(n, e))}
            for path, saved in save.files.items()
        }
        with_tensors = tuple(path for path in save.with_tensors if not self(path))
        return replace(save, files=files, with_tensors=with_tensors)

    def notes(self) -> list[str]:
        """Say what each pattern has left out."""
        notes = [
            f"--ignore {word} {'left out that place' if is_used else 'left out nothing'}."
            for word, is_used in self._words.items()
        ]
        for pattern in self._expressions:
            names = sorted(name for name, matched in self._matches.items() if pattern in matched)
            what = f"left out {abridged(names)}" if names else "matches no name"
            notes.append(f"--ignore {pattern} {what}.")
        return notes
