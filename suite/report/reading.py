"""Reads `results.json` back, checking it against the types in `results`."""

import json
import math
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from sameloss.common.errors import UsageError, require
from sameloss.suite.report.text import one_line
from sameloss.suite.results import FORMAT, MAX_SHARDS, NAME, STATUSES, Run

MAX_MEBIBYTES = 256
_NAMES = {str: "text", int: "a whole number", float: "a number"}
_hints = cache(get_type_hints)


def results_file(path: Path) -> Path:
    return path / NAME if path.is_dir() else path


def read_run(path: Path) -> Run:
    """`path` is a run's folder or its results file. Keys that are not known are ignored."""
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
        return json.loads(data)  # which, given bytes, takes a BOM and UTF-16
    except json.JSONDecodeError as error:
        reason = f"{error.msg}: line {error.lineno}, column {error.colno}"
        raise UsageError(f"it is damaged or is not JSON ({reason})") from None
    except (ValueError, RecursionError):
        raise UsageError("it is damaged or is not JSON") from None


def _run(document: Any) -> Run:
    foreign = "it is not a results file of sameloss, which has `format` and `results`"
    require(isinstance(document, dict) and "format" in document, foreign)
    version = _convert(document["format"], int, "format")
    require(version >= 1, foreign)
    require(version <= FORMAT, f"it has format {version}, newer than {FORMAT}: upgrade sameloss")
    require(document.get("results") is not None, foreign)
    environment = document.get("environment") or {}
    if isinstance(environment, dict):
        environment = {key: str(value) for key, value in environment.items()}
    run: Run = _convert({**document, "environment": environment}, Run, "")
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


def _convert(value: Any, kind: Any, where: str) -> Any:
    if kind in _NAMES:
        if kind is float and value is None:
            return math.nan
        if kind is float and type(value) is int and abs(value) < 1e300:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if type(value) is not kind:
            raise UsageError(f"{where} must be {_NAMES[kind]}, not {json.dumps(value):.40}")
        return value
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:  # with None, which is the default and so never comes here
        return _convert(value, inner[0], where)
    if origin in (list, tuple):
        require(isinstance(value, list), f"{where} must be a list")
        kinds = inner if origin is tuple and ... not in inner else inner[:1] * len(value)
        require(len(kinds) == len(value), f"{where} must have {len(kinds)} items")
        return origin(_convert(item, kinds[n], f"{where}[{n}]") for n, item in enumerate(value))
    require(isinstance(value, dict), f"{where} must be an object")
    if is_dataclass(kind):
        return _record(value, kind, f"{where}." if where else "")
    return {key: _convert(item, inner[1], f"{where}[{key!r:.40}]") for key, item in value.items()}


def _record(value: dict[str, Any], kind: Any, prefix: str) -> Any:
    given = {}
    for each in fields(kind):
        name, needed = each.name, each.default is MISSING and each.default_factory is MISSING
        require(name in value or not needed, f"{prefix}{name} is missing")
        if needed or value.get(name) is not None:
            given[name] = _convert(value[name], _hints(kind)[name], prefix + name)
    return kind(**given)
