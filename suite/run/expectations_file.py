"""Reading the files that describe known failures. See docs/findings.md."""

import difflib
import importlib.resources
import re
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import webencodings
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from sameloss.common.errors import UsageError, require, require_choice
from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import FRAMEWORK_OF, FRAMEWORKS
from sameloss.suite.results import RED
from sameloss.suite.run.catalogue import USERS_CASES, all_cases
from sameloss.suite.run.expectations import Expectation
from sameloss.suite.settings import require_kind, word

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MAX_BYTES = 1 << 20
UNLISTED = ("explore.", "replay.")  # these commands make their cases as they go
REQUIRED = ("case", "status", "message", "reason")


def load(own: Path | None = None) -> list[Expectation]:
    """Read the user's own expectations, if there are any, and then the built-in ones."""
    users = read(own, [*all_cases(), *USERS_CASES]) if own else []
    return [*users, *(each for path in built_in() for each in read(path))]


def built_in() -> list[Path]:
    folders = (importlib.resources.files(f"sameloss.{name}_cases") for name in FRAMEWORKS)
    return [Path(str(folder), "expectations.toml") for folder in folders]


def read(path: Path, cases: Sequence[Case] | None = None) -> list[Expectation]:
    """Read one file. If `cases` are given, each entry must name one of them."""
    text = _text_of(path)
    lines = text.split("\n")
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        last = f"line {len(text.rstrip().splitlines())}"
        reason = str(error).replace("end of document", last)
        raise UsageError(f"{path} is not valid TOML: {reason}") from None

    def locate(key: str, start: int = 0) -> str:
        """The parser keeps no positions, so look for the line that sets the key."""
        sets = re.compile(rf"""[\s\["']*{re.escape(key)}["'\s]*[=.\]]""")
        found = (number for number in range(start, len(lines)) if sets.match(lines[number]))
        return f"{path}:{next(found, start) + 1}"

    version, entries = content.get("format"), content.get("expectation", [])
    for key in sorted(content.keys() - {"format", "expectation"}):
        raise UsageError(f"{locate(key)}: {_unknown('key', key, ('format', 'expectation'))}")
    require(
        type(version) is int,
        f"{locate('format')}: the file must start with format = {FORMAT}, without quotes",
    )
    require(version == FORMAT, f"{locate('format')}: this sameloss reads format {FORMAT} only")
    require(
        isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries),
        f"{locate('expectation')}: each entry must start with [[expectation]]",
    )
    header = re.compile(r"""\s*\[\[["'\s]*expectation["'\s]*\]\]""")
    starts = [number for number, line in enumerate(lines) if header.match(line)]
    expectations = []
    for entry, start in zip(entries, [*starts, *[0] * len(entries)], strict=False):
        values = {}
        for key, value in entry.items():
            try:
                values[key] = _value(key, value)
            except UsageError as error:
                raise UsageError(f"{locate(key, start)}: {error}") from None
        here = locate("expectation", start)
        missing = ", ".join(key for key in REQUIRED if key not in values)
        require(not missing, f"{here}: this expectation has no {missing}")
        expectations.append(each := Expectation(here, **values))
        is_listed = not each.case.startswith(UNLISTED)
        if cases is not None and is_listed and not any(map(each.names, cases)):
            if any(fnmatchcase(case.id, each.case) for case in cases):
                named = " and ".join(each.versions)
                raise UsageError(f"{locate('versions', start)}: {each.case} does not run {named}")
            unknown = _unknown("case", each.case, [case.id for case in cases], "`sameloss list`")
            raise UsageError(f"{locate('case', start)}: {unknown}")
    return expectations


def _text_of(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        require(len(raw) <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
        text, _ = webencodings.decode(raw, "utf-8", errors="strict")  # honours a byte order mark
        return re.sub(r"\r+\n?", "\n", text)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8: save the file as UTF-8") from None


def _value(key: str, value: object) -> Any:
    if key == "versions":
        return _versions(value)
    require(key in _READERS, _unknown("key", key, [*_READERS, "versions"]))
    require(isinstance(value, str) and value.strip(), f"{key} must be some text, not {value!r}")
    return _READERS[key](str(value))


def _versions(table: object) -> dict[str, SpecifierSet]:
    if not isinstance(table, dict):
        raise UsageError(f'versions must be a table such as {{ torch = ">=2.7" }}, not {table!r}')
    found = {}
    for name, text in table.items():
        complaint = f'{text!r} is no version specifier, such as ">=2.7,<3"'
        require(isinstance(text, str) and text.strip(", "), complaint)
        try:
            found[_choice("a key of versions", name, tuple(FRAMEWORK_OF))] = SpecifierSet(text)
        except InvalidSpecifier:
            raise UsageError(complaint) from None
    return found


def _pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"message is no regular expression: {error}") from None
    require(
        not any(map(pattern.search, ("", "\0"))),
        f"the message {text!r} matches any failure: quote some of the one that is known",
    )
    return pattern


def _choice(what: str, text: str, choices: tuple[str, ...]) -> str:
    require_choice(what, word(text), choices)
    return word(text)


def _unknown(what: str, name: str, known: Sequence[str], listed: str = "") -> str:
    near = [each for each in known if each.endswith(f".{name}")]
    near = near or difflib.get_close_matches(name.lower(), known, 1)
    hint = f"did you mean {near[0]}?" if near else f"choose from {listed or ', '.join(known)}"
    return f"unknown {what} {name!r}: {hint}"


_READERS: dict[str, Callable[[str], Any]] = {
    "case": lambda text: text.strip().removeprefix("sameloss."),
    "status": lambda text: _choice("status", text, RED),
    "message": _pattern,
    "reason": lambda text: " ".join(text.split()),
    "link": str.strip,
    "device": lambda text: require_kind(word(text)),
}
