"""Reads `results.json` back, checking it against the types in `results`."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from sameloss.common.errors import UsageError, require
from sameloss.suite.report.text import one_line
from sameloss.suite.results import BOTH, FORMAT, MAX_SHARDS, NAME, STATUSES, Result, Run

MAX_MEBIBYTES = 256


class _Header(msgspec.Struct):
    format: int


def results_file(path: Path) -> Path:
    return path / NAME if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Read a run from its folder or its results file. Keys that are not known are ignored."""
    file = results_file(path)
    try:
        require(file.exists(), "no such file or folder")
        return _run(_document(file))
    except (UsageError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(one_line(f"cannot read {file}: {reason}")) from None


def _document(file: Path) -> Any:
    with file.open("rb") as stream:
        data = stream.read((MAX_MEBIBYTES << 20) + 1)
    require(len(data) <= MAX_MEBIBYTES << 20, f"it is larger than {MAX_MEBIBYTES} MiB")
    require(data.strip(), "it is empty")
    try:
        # Given bytes, `json.loads` also accepts a BOM and UTF-16.
        return json.loads(data, object_hook=_without_nulls)
    except json.JSONDecodeError as error:
        reason = f"{error.msg}: line {error.lineno}, column {error.colno}"
        raise UsageError(f"it is damaged or is not JSON ({reason})") from None
    except (ValueError, RecursionError):
        raise UsageError("it is damaged or is not JSON") from None


def _run(document: Any) -> Run:
    foreign = "it is not a results file of sameloss, which has `format` and `results`"
    require(isinstance(document, dict) and "format" in document, foreign)
    version = _convert({"format": document["format"]}, _Header).format
    require(version >= 1, foreign)
    require(version <= FORMAT, f"it has format {version}, newer than {FORMAT}: upgrade sameloss")
    require(document.get("results") is not None, foreign)
    environment = document.get("environment") or {}
    if isinstance(environment, dict):
        environment = {key: str(value) for key, value in environment.items()}
    run: Run = _convert({**document, "environment": environment}, Run)
    run.results = [
        result if "family" in stored else with_fields_from_id(result)
        for result, stored in zip(run.results, document["results"], strict=True)
    ]
    for index, count in filter(None, (run.shard, *run.merged_shards)):
        require(1 <= index <= count <= MAX_SHARDS, f"there is no shard {index}/{count}")
    for number, result in enumerate(run.results):
        where = f"results[{number}]"
        require(result.id.strip(), f"{where}.id is empty")
        require(
            result.status in STATUSES,
            f"{where}.status is {result.status!r:.40}, not one of {', '.join(STATUSES)}",
        )
        lengths = [{len(curve.steps), len(curve.losses)} for curve in result.curves]
        lengths += [{len(each.steps), len(each.gaps), len(each.bounds)} for each in result.gaps]
        require(all(len(each) == 1 for each in lengths), f"{where} lacks a value for some step")
    for seconds in (run.seconds, *(result.seconds for result in run.results)):
        require(0 <= seconds < math.inf, f"seconds must be a time from 0 up, not {seconds}")
    return run


def _convert(value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(str(error)) from None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A null stands for a number that was not finite, or else for a key that is left out."""
    found: dict[str, Any] = {}
    for key, value in fields.items():
        if isinstance(value, list):
            found[key] = [math.nan if item is None else item for item in value]
        elif value is not None or key in ("gap", "bound"):
            found[key] = math.nan if value is None else value
    return found


def with_fields_from_id(result: Result) -> Result:
    """Fill in the family, scenario, framework and layouts, which older releases did not store."""
    ours = r"(?:(torch|paddle)_cases|suite)\.test_\w+\.Test(\w+)\.test_(\w+)"
    if found := re.fullmatch(ours, result.id):
        pair = re.fullmatch(r"(\d+_\d+_\d+)_to_(\d+_\d+_\d+)", found[3])
        result = replace(result, framework=found[1] or BOTH, layouts=pair.groups() if pair else ())
        return replace(result, family=found[2], scenario=found[3])
    if found := re.fullmatch(r"([\w.]+)\.(?:test_)?(\w+)", result.id):
        return replace(result, family=found[1], scenario=found[2])
    return result
