"""Reading the frameworks' pickles without running them.

Nothing that a pickle names is imported or called. A name on the allow-list becomes an inert
`Record` that keeps its arguments, and any other name is refused.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

from sameloss.common.errors import CheckpointError


class Record:
    """Stands in for an object of the class, or the result of the function, called `name`."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(frozen=True)
class Extent:
    """A long byte string that was left in its file."""

    offset: int
    length: int


class _Unpickler(pickle._Unpickler):  # only the pure-Python one lets us override opcodes
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    read: Callable[[int], bytes]
    append: Callable[[object], None]
    _unframer: Any

    def __init__(
        self, file: IO[bytes], allowed: re.Pattern[str], source: Path, strict: bool
    ) -> None:
        super().__init__(file)
        self.file, self.allowed, self.source, self.strict = file, allowed, source, strict
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if dotted == "collections.OrderedDict":
            return lambda *items: OrderedDict(*items)
        if dotted == "builtins.tuple":
            return lambda items: tuple(items)
        if dotted == "builtins.getattr":
            return self._member
        if not self.allowed.fullmatch(dotted):
            raise CheckpointError(
                f"{self.source} is refused: its pickle calls for {dotted[:200]!r}"
            )
        return type("Record", (Record,), {"name": dotted})

    def _member(self, owner: Any, name: str) -> Record:
        """Some Pythons pickle an enum's member as a call of `getattr`."""
        if self.strict and not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
            raise CheckpointError(f"{self.source} is refused: its pickle asks for {name[:200]!r}")
        return Record(owner, name)

    def persistent_load(self, pid: Any) -> Any:
        return pid

    def _bytes(self, code: str) -> None:
        (length,) = struct.unpack(code, self.read(struct.calcsize(code)))
        frame = self._unframer.current_frame
        if length < 1 << 16 or (frame and frame.tell() < len(frame.getbuffer())):
            self.append(self.read(length))
        elif self.file.tell() + length > self.size:
            raise EOFError
        else:
            self.append(Extent(self.file.tell(), length))
            self.file.seek(length, io.SEEK_CUR)

    dispatch[pickle.BINBYTES[0]] = lambda self: self._bytes("<I")
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._bytes("<Q")


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Report a failure to parse `source` as a CheckpointError that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{source} is missing") from None
    except PermissionError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__} {error}".split())[:200]
        raise CheckpointError(f"{source} is truncated or damaged ({reason})") from None


def unpickle(file: IO[bytes], allowed: re.Pattern[str], source: Path, strict: bool = False) -> Any:
    """`strict` is for a file that a framework will run: `getattr` may name only a constant."""
    with reading(source):
        return _Unpickler(file, allowed, source, strict).load()
