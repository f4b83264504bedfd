"""What makes two failures alike, and the search for the smallest scenario that fails alike."""

import re
from collections.abc import Generator

from sameloss.suite.explore.drawing import Build
from sameloss.suite.explore.features import FEATURES, Choices
from sameloss.suite.results import Result

# Yields choices to try, is told whether they failed alike, and returns the smallest that did.
Shrinking = Generator[Choices, bool, Choices]


def symptom(result: Result) -> tuple[str, ...]:
    """A failure, without what a smaller scenario would change: layouts, names and figures."""
    lines = re.sub(r"^Phase \d+ \(.*?\): (On stage \d+, rank \d+: )?", "", result.message).split(
        "\n"
    )
    if result.status == "error" and (place := re.fullmatch(r"\(in (\S+), (.*):\d+\)", lines[-1])):
        return result.status, re.split(r"[: ]", lines[0])[0], place[1], place[2].split("/")[-1]
    if result.status == "fail" and result.lost:
        return result.status, *result.lost
    if result.status == "fail" and " leaves " in lines[0]:
        return result.status, "exact" if "must be identical" in lines[0] else "bounded"
    words = re.sub(r"\b(torch|paddle) \d\S*( [a-z0-9_]+)*(?=[,.]| hold| rec)", "", lines[0])
    return result.status, " ".join(re.findall(r"(?<![\w.])[A-Za-z]+(?![\w]|\.\w)", words))


def shrink(choices: Choices, build: Build) -> Shrinking:
    """Drop features in ever smaller groups, then try plainer values, until nothing more goes."""
    tried = {build(choices): True}

    def fails(candidate: Choices) -> Generator[Choices, bool, bool]:
        scenario = build(candidate)
        if scenario and scenario not in tried:
            tried[scenario] = yield candidate
        return bool(scenario) and tried[scenario]

    size, before = len(choices), None
    while choices != before or size > 1:
        size, before = max(1, size // 2), choices
        names = [name for name in choices if name != "framework"][::-1]  # dependants first
        for start in range(0, len(names), size):
            candidate = {n: v for n, v in choices.items() if n not in names[start : start + size]}
            if (yield from fails(candidate)):
                choices = candidate
        for name in [name for name in names if name in choices and size == 1]:
            values = FEATURES[name].values
            for value in values[1 : values.index(choices[name])] if name != "seed" else ():
                if (yield from fails(candidate := {**choices, name: value})):
                    choices = candidate
                    break
    return choices


def explains(smallest: Choices, choices: Choices) -> bool:
    """Whether a scenario has every feature that the smallest failing one needs.

    A size may be larger, and a feature that the resumed phase has counts too.
    """

    def has(name: str, value: object) -> bool:
        own = [choices[each] for each in (name, f"then_{name}") if each in choices]
        return value in own or (bool(own) and type(value) is int)

    needed = {name: value for name, value in smallest.items() if name != "seed"}
    if choices.get("other_framework") and not needed.get("other_framework"):
        del needed["framework"]
    return all(has(name, value) for name, value in needed.items())
