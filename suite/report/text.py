"""Text from ranks and from files, made fit to show."""

import re

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]*[mK]")
# Control characters except tab and newline, bidirectional marks, and what XML or UTF-8 forbids.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Make text safe to print: drop colour codes, and spell out any other control character."""
    if text.replace("\n", "").isprintable():  # nearly always, and far quicker to tell
        return text
    text = re.sub(r"\r\n?", "\n", _COLOUR_CODE.sub("", text))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def unbroken(text: str) -> str:
    """Make one printable line with every space kept, since those in a quoted argument count."""
    return printable(text).replace("\n", " ")


def first_line(text: str) -> str:
    return one_line(printable(text).strip().partition("\n")[0])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def count_of(kind: str, count: int) -> str:
    """Word a number of devices, as in "2 GPUs" or "1 npu device"."""
    return counted(count, "GPU" if kind == "gpu" else f"{kind} device")
