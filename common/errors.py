"""Errors that the user can fix. The command line prints them without a traceback."""


class UsageError(ValueError):
    """Bad input: an option, a layout, a recipe or a file."""


class CheckpointError(UsageError):
    """A checkpoint is missing, damaged or not the one that is needed."""


class BuildError(UsageError):
    """What is to be tested is missing, too old or does not import."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_counts(owner: object, *fields: str, least: int = 1) -> None:
    """Refuse fields of `owner` that are not whole numbers from `least` up."""
    for field in fields:
        value = getattr(owner, field)
        require(
            type(value) is int and value >= least,
            f"{type(owner).__name__}.{field} must be a whole number from {least} up, not {value!r}",
        )


def require_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{what} must be one of {', '.join(choices)}, not {value!r}")
