"""Recognises the folders of well-known trainers, and knows what each has when it is finished."""

import re
from collections import defaultdict
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.errors import CheckpointError

TRANSFORMERS = "Transformers' Trainer"
# There is one such file for each rank, from 0. Paddle's trainers number a single one by the ranks.
RANKED = re.compile(r"(rng_state_|random_states_)(\d{1,7})(\.\w+)")
TRAINER_FILES = re.compile(r"(optimizer|scheduler|rng_state)\b.*|rng_state_\d+\.pth")


def writer_of(folder: Path, contents: Contents) -> str:
    """The trainer's name, or "". Raises CheckpointError if a file that it writes is missing."""
    names = {each.name for each in folder.iterdir()}
    is_numbered = re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.resolve().name)
    has_state = is_numbered or any(map(TRAINER_FILES.fullmatch, names))
    is_trainer = "trainer_state.json" in names or ("training_args.bin" in names and has_state)
    if is_trainer and "paddle" in repr(contents.values.get("training_args")):
        if has_state and not contents.values.get("training_args/ignore_save_lr_and_optim"):
            _require(folder / "scheduler.pdparams")
        return "paddleformers' Trainer"
    if not any(kind == "pickle" for kind in contents.files.values()):  # see RANKED
        _require_every_rank(contents)
    if is_trainer:
        _require(folder / "trainer_state.json")
        return TRANSFORMERS
    if "optimizer.bin" in names or any(name.startswith("random_states_") for name in names):
        _require(folder / "random_states_0.pkl")
        return "accelerate"
    return "torchtitan" if "train_state.step" in contents.values else ""


def _require(path: Path) -> None:
    if not path.exists():
        raise CheckpointError(f"{path} is missing: the save is unfinished")


def _require_every_rank(contents: Contents) -> None:
    last: dict[tuple[Path, str, str], int] = defaultdict(int)
    for path in contents.files:
        if match := RANKED.fullmatch(path.name):
            key = path.parent, match[1], match[3]
            last[key] = max(last[key], int(match[2]))
    for (folder, stem, suffix), highest in last.items():
        for rank in range(highest):
            _require(folder / f"{stem}{rank}{suffix}")
