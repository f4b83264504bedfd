"""Reads the configuration that `--model` names: a file, a folder, or a model on the hub."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.huggingface import CONFIG
from sameloss.common.errors import UsageError, require
from sameloss.suite.settings import Settings

MAX_BYTES, HUB_SECONDS = 1 << 20, 60
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# It runs beside Transformers, whose client knows the user's token, mirror and cache.
FETCH = """
import sys
try:
    from huggingface_hub import hf_hub_download
    print(hf_hub_download(*sys.argv[1:]))
except Exception as error:
    sys.exit(" ".join(str(error).split()))
"""


def read(name: str, settings: Settings) -> dict[str, Any]:
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            path /= CONFIG
        elif not path.exists() and HUB_NAME.fullmatch(name) and path.suffix != ".json":
            path = _fetched(name, settings.python("transformers"))
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--model: cannot read {path}: {error.strerror}") from None
    require(len(text) <= MAX_BYTES, f"--model: {path} is over 1 MiB, so it is no {CONFIG}")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--model: {path} is not JSON: {error}") from None
    require(isinstance(config, dict), f"--model: {path} is no {CONFIG}, which is one JSON object")
    return dict(config)


def _fetched(name: str, python: str) -> Path:
    """Download the model's configuration, and none of its other files."""
    failed = f"--model: there is no file {name}, and the hub gave no {CONFIG} for that name"
    with tempfile.TemporaryDirectory() as empty:  # so that no module of the user's is imported
        command = [python, "-c", FETCH, name, CONFIG]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, cwd=empty, timeout=HUB_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"{failed} within {HUB_SECONDS} s") from None
    require(not done.returncode, f"{failed}: {''.join(done.stderr.splitlines()[-1:])}")
    return Path(done.stdout.splitlines()[-1])
