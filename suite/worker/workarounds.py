"""The framework's bugs that this rank has worked around. Its case's result lists them."""

applied: set[str] = set()


def declare(known_case: str) -> None:
    """`known_case` names the scenario of `test_known` that shows the bug."""
    applied.add(known_case)
