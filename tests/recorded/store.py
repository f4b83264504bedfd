"""Keeps what the runs of live checks recorded, and replays it through the judges.

A file has the runs of many checks. Equal sketches are stored once, since ports share an original.
"""

import argparse
import functools
import lzma
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from sameloss.common.state.sketches import WIDTH
from sameloss.suite.check.checking import judged
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.runner.launcher import CommandError
from sameloss.suite.check.runs import Runs
from sameloss.suite.cli import check as command

HERE = Path(__file__).parent
SUMS = 48  # of a shortened sketch
# A traceback or a log names the folders of the machine that it came from.
FOLDER = re.compile(r"(?<![\w.}])/(?:[^\s/\"']+/)+")


@dataclass
class Failure:
    message: str
    status: str


class _Run(msgspec.Struct):
    recording: Recording | None = None
    failure: Failure | None = None


class _File(msgspec.Struct):
    sketches: list[bytes]
    checks: dict[str, msgspec.Raw]


def write(path, checks, preset=0):
    """`checks` has the runs of each check, by their labels."""
    sketches = {}

    def number(sketch):
        return sketches.setdefault(sketch.tobytes(), len(sketches))

    def stored(run):
        if isinstance(run, Failure):
            return _Run(failure=replace(run, message=FOLDER.sub("", run.message)))
        return _Run(replace(run, output=""))

    encoder = msgspec.msgpack.Encoder(enc_hook=number)
    encoded = {
        name: msgspec.Raw(encoder.encode({label: stored(run) for label, run in runs.items()}))
        for name, runs in checks.items()
    }
    path.write_bytes(lzma.compress(encoder.encode(_File(list(sketches), encoded)), preset=preset))


class Stored:
    """The checks of a file, each decoded when it is asked for."""

    def __init__(self, path):
        file = msgspec.msgpack.decode(lzma.decompress(path.read_bytes()), type=_File)
        self.names, self._checks = list(file.checks), file.checks
        self._decoder = msgspec.msgpack.Decoder(
            dict[str, _Run], dec_hook=lambda _, number: np.frombuffer(file.sketches[number])
        )

    def __getitem__(self, name):
        runs = self._decoder.decode(self._checks[name])
        return {label: run.recording or run.failure for label, run in runs.items()}


def file_of(group):
    return HERE / f"{group}.msgpack.xz"


@functools.cache
def stored(group):
    return Stored(file_of(group))


def replay(check, runs):
    """Return the result that the check gives if its runs record these."""

    def launch(job):
        if isinstance(run := runs[job.label], Failure):
            raise CommandError(run.message, run.status)
        if job.schedule.first_step and run.channel == "hooks" and run.steps:
            assert job.schedule.first_step(run.first) == run.numbers[0]
        return run

    parser = argparse.ArgumentParser()
    command.configure(parser)
    words = [re.sub(r"^python\b|^\{python\}", sys.executable, word) for word in check.arguments]
    request = command.request_of(parser.parse_args(words))
    with tempfile.TemporaryDirectory() as scratch:
        return judged(Runs(request, launch, Path(scratch), lambda *_: None))


def lightened(check, runs):
    """Keep as few traced steps and as short sketches as still give the check's verdict."""
    for steps in (1, 2, None):
        light = {
            label: run
            if isinstance(run, Failure)
            else replace(
                run, traces=_shortened(run.traces[:steps]), evaluation=_shortened(run.evaluation)
            )
            for label, run in runs.items()
        }
        with suppress(AssertionError, KeyError):  # with fewer steps, it may ask for other runs
            check.verify(replay(check, light))
            return light
    return runs


def _shortened(value):
    """Some of a sketch's sums are a sketch too, once they are scaled."""
    if isinstance(value, np.ndarray):
        short = value[:SUMS] * (WIDTH / SUMS) ** 0.5 if len(value) == WIDTH else value
        return short.astype(np.float32).astype(float)
    if is_dataclass(value):
        return replace(value, **_shortened(vars(value)))
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    return type(value)(map(_shortened, value)) if isinstance(value, list | tuple) else value
