"""Records live trainers, and checks others against those baselines."""

import itertools
from pathlib import Path

from trainers.catalogue import Check

PAIR = "tests/trainers/same_start.py"
BOTH = "torch._dynamo,torch.distributed.fsdp,torch.distributed.pipelining,paddle"


def pair(words):
    return ["python", PAIR, *words.split()]


class Baselines:
    """Records each command once, when a check first needs it."""

    def __init__(self, checker, folder, steps=11):
        self._checker, self._folder, self._steps = checker, Path(folder), steps
        self._files, self._numbers = {}, itertools.count()

    def file(self, command, *options, warm=BOTH):
        if (key := (*command, *options)) not in self._files:
            file = self._folder / f"baseline-{next(self._numbers)}.json"
            words = ["--record", file, "--steps", self._steps, *options, "--", *command]
            result = self.run(words, warm)
            assert result.status == "pass", result.message
            self._files[key] = file
        return self._files[key]

    def check(self, recorded, command, *options, warm=BOTH):
        """Return the verdict on `command`, given the baseline of `recorded`."""
        file = self.file(recorded, warm=warm)
        return self.run(["--baseline", file, *options, "--", *command], warm)

    def run(self, words, warm=BOTH):
        check = Check("", list(map(str, words)), "", warm=warm)
        out = self._folder / str(next(self._numbers))
        result, _ = self._checker.run(check, out)
        assert result.status != "pass" or not list(out.glob("results/check.*")), "files are left"
        return result


def text(result):
    return "\n".join([result.message, *result.notes])
