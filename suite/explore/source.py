"""Writes a scenario as a short test file, in the public API."""

import json
import re
import textwrap
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import sameloss
from sameloss.common.spec.scenario import Scenario

WIDTH = 100
TEMPLATE = '''\
"""Found by `sameloss explore`. Run it with `sameloss run` and this file's name."""

{failure}

{standard_imports}

{imports}

{definitions}


class TestFound(ScenarioTest):
    scenarios = [Scenario("found", {checks})]


if __name__ == "__main__":
    unittest.main()
'''


def source_of(scenario: Scenario, failure: str) -> str:
    recipes = list(dict.fromkeys(phase.recipe for phase in scenario.phases))
    names: dict[Any, str] = {}
    lines = []
    for value, name in (
        *zip(recipes, ("recipe", "later"), strict=False),
        *zip(scenario.phases, ("first", "second", "third", "fourth"), strict=False),
    ):
        call, parts = type(value).__name__, _arguments(value, names)
        if name == "later":
            call, parts = "replace", ["recipe", *_changes(recipes[0], value, names)]
        line = f"{name} = {call}({', '.join(parts)})"
        if len(line) > WIDTH:
            line = "\n    ".join([f"{name} = {call}(", *(f"{p}," for p in parts)])
            line += "\n)"
        lines.append(line)
        names[value] = name
    definitions, checks = "\n".join(lines), _code(scenario.checks, names)
    used = {*re.findall(r"\b[A-Z]\w+(?=\()", definitions + checks), "Scenario", "ScenarioTest"}
    listed = ", ".join(sorted(used & set(sameloss.__all__)))
    imports = textwrap.fill(listed, WIDTH, initial_indent="    ", subsequent_indent="    ")
    comment = textwrap.wrap(failure, WIDTH - 2, max_lines=4, placeholder=" ...")
    standard = ["import unittest", *(["from dataclasses import replace"] if recipes[1:] else [])]
    return TEMPLATE.format(
        standard_imports="\n".join(standard),
        failure="\n".join(f"# {line}" for line in comment),
        imports=f"from sameloss import (\n{imports},\n)",
        definitions=definitions,
        checks=checks,
    )


def _code(value: Any, names: dict[Any, str]) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(_code(each, names) for each in value)}]"
    if is_dataclass(value):
        return names.get(value) or f"{type(value).__name__}({', '.join(_arguments(value, names))})"
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _changes(first: Any, later: Any, names: dict[Any, str]) -> list[str]:
    return [
        f"{field.name}={_code(own, names)}"
        for field in fields(later)
        if (own := getattr(later, field.name)) != getattr(first, field.name)
    ]


def _arguments(value: Any, names: dict[Any, str]) -> list[str]:
    """Those that have no default, and by keyword those that differ from theirs."""
    return [
        f"{'' if field.default is MISSING else f'{field.name}='}{_code(own, names)}"
        for field in fields(value)
        if (own := getattr(value, field.name)) != field.default
    ]
