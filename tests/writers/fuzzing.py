"""Spoils written checkpoints at random, and reads them under caps on time and memory.

    python tests/writers/fuzzing.py SEED ROUNDS FOLDER...

The folders are those that the `by_*.py` scripts filled. It fails on a traceback, a hang or a huge
allocation, and if a zip with checksums is called whole though its contents changed.
"""

import contextlib
import io
import pickle
import pickletools
import random
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from resealing import is_pickle, resealed

from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.suite.cli.main import main

SECONDS, MEMORY = 20, 2 << 30
EDGES = [b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x00" * 8, b"9999999999", b"-1", b"[" * 9999]
CONSTANTS = ("BININT", "BININT1", "BININT2", "BINUNICODE", "BINGET", "NONE", "NEWTRUE", "NEWFALSE")
ODD = (
    0,
    1,
    2,
    5,
    -1,
    1 << 20,
    1 << 31,
    1 << 47,
    1 << 70,
    0.5,
    float("nan"),
    None,
    True,
    "",
    (),
    [],
)


def spoiled(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice((1, 1, 2, 8))):
        # Most of the structure is near an end.
        at = int(len(content) * chance.choice((1, -1)) * chance.random() ** 3)
        other, size = chance.randrange(len(content) + 1), chance.choice((1, 1, 4, 64))
        piece = chance.choice((chance.randbytes(size), content[other : other + size], b"", *EDGES))
        if chance.random() < 0.5:
            content[at : at + 1] = [
                each ^ 1 << chance.randrange(8) for each in content[at : at + 1]
            ]
        else:
            content[at : at + (len(piece) or size)] = piece
    return bytes(content)


def misstated(pickled, chance):
    """Change one number or text, so that the pickle can still be followed."""
    found = list(pickletools.genops(pickled))
    places = [n for n, (op, _, _) in enumerate(found) if op.name in CONSTANTS]
    at, other = chance.choice(places), chance.choice(places)
    odd = pickle.dumps(chance.choice(ODD), 2)[2:-1].removesuffix(b"q\0")
    new = chance.choice((odd, pickled[found[other][2] : found[other + 1][2]]))
    return pickled[: found[at][2]] + new + pickled[found[at + 1][2] :]


def run(*arguments):
    shown = io.TextIOWrapper(io.BytesIO(), "utf-8")
    signal.alarm(SECONDS)  # which ends the process
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(errors := io.StringIO()):
        status = main(list(map(str, arguments)))
    assert status in (0, 1, 2) and "MemoryError" not in errors.getvalue(), errors.getvalue()
    return status


def fuzz(seed, rounds, folders, scratch):
    chance, statuses, targets = random.Random(seed), Counter(), []
    for number, note in enumerate(n for each in folders for n in sorted(each.glob("*.loaded"))):
        path = note.parent / note.stem.replace(":", "/")
        (copy := scratch / str(number) / path.name).parent.mkdir()
        (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
        mapping = ["--mapping", m] if (m := note.with_suffix(".toml")).exists() else []
        files = open_checkpoint(copy).contents.files
        targets += [(path, copy, mapping, *each) for each in files.items()]
    for number in range(rounds):
        path, copy, mapping, file, kind = targets[number % len(targets)]
        content = file.read_bytes()
        # With a checksum that matches, the damage reaches what joins the ranks' files.
        if is_resealed := kind == "torch.save" and chance.random() < 0.5:
            file.write_bytes(resealed(content, is_pickle, lambda raw: misstated(raw, chance)))
        else:
            file.write_bytes(spoiled(content, chance))
        print(f"round {number}: {file}", flush=True)
        statuses[status := run("inspect", copy, *mapping, *["--json"] * chance.randrange(2))] += 1
        if status < 2:
            has_checksums = kind == "torch.save" or file.match("dcp/*.distcp")
            assert run("diff", path, copy) == 0 or is_resealed or not has_checksums
            form = chance.choice(("portable", "safetensors"))
            if run("convert", copy, scratch / "out", "--to", form, *mapping) == 0:
                assert run("inspect", scratch / "out") < 2
                shutil.rmtree(scratch / "out")
        file.write_bytes(content)
    return statuses


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    with tempfile.TemporaryDirectory() as name:
        found = fuzz(int(sys.argv[1]), int(sys.argv[2]), map(Path, sys.argv[3:]), Path(name))
    print(f"Exit statuses: {dict(sorted(found.items()))}")
