"""Commands as we print them, to be pasted into a shell."""

import os
import shlex
from collections.abc import Iterable

_ESCAPES = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\t": r"\t"}


def command_line(words: Iterable[str]) -> str:
    """Join a command's words into one printable line, from which bash reads the same words.

    `shlex.join` leaves a newline, a tab or a control character as it is. Our reports indent,
    expand or spell out those, and that would change the argument. `shlex.split` cannot read
    the `$'...'` that is used here instead, so a command for `--against` takes `shlex.join`.
    """
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    return shlex.quote(word) if word.isprintable() else f"$'{''.join(map(_escaped, word))}'"


def _escaped(character: str) -> str:
    if character.isprintable() or character in _ESCAPES:
        return _ESCAPES.get(character, character)
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
