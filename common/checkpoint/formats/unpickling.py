"""Reading pickles without running them.

Nothing that a pickle names is imported or called. Each name becomes an inert `Record` that keeps
its arguments. For a file that a framework will then run, an allow-list refuses all other names.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, ClassVar

from sameloss.common.checkpoint.formats.refusals import UnsupportedError, foreign_format
from sameloss.common.checkpoint.formats.views import Extent, reading
from sameloss.common.errors import CheckpointError

MAX_KEY_PARTS = 1000
GETATTR = "builtins.getattr"


class Record:
    """Stands in for an object of the class, or the result of the function, called `name`."""

    name: ClassVar[str] = "a call"
    arguments: tuple[Any, ...]
    items: dict[Any, Any]  # if the object is a dictionary or a list too
    state: Any = None

    def __new__(cls, /, *arguments: Any, **options: Any) -> Record:
        record = super().__new__(cls)
        record.arguments, record.items = arguments, options
        return record

    def __call__(self, *arguments: Any) -> Record:
        return Record(self, *arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


@lru_cache(maxsize=1024)
def _record_class(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})


class Window(io.RawIOBase):
    """A byte range of a file as a file of its own. No read allocates more than the range has."""

    def __init__(self, file: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self.file, self.start, size = file, start, file.seek(0, io.SEEK_END)
        self.end = size if length is None else min(size, start + length)
        self.at = file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (self.start, self.at, self.end)[whence]
        self.at = self.file.seek(max(self.start, base + offset))
        return self.at - self.start

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.end - self.at)
        content = self.file.read(left if size < 0 else min(size, left))
        self.at += len(content)
        return content

    def readline(self, size: int | None = -1) -> bytes:
        line = self.file.readline(max(0, self.end - self.at))
        self.at += len(line)
        return line


def _require_plain_keys(keys: Iterable[Any]) -> None:
    """Hashing a tuple visits all that it nests, which a short pickle can make endless."""
    for key in keys:
        waiting, parts = [key], 0
        while waiting and isinstance(key, tuple):
            if isinstance(each := waiting.pop(), tuple):
                waiting += each
                if (parts := parts + len(each)) > MAX_KEY_PARTS:
                    raise UnsupportedError(f"a key has over {MAX_KEY_PARTS:,} parts")


def _ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    _require_plain_keys(key for key, _ in pairs)
    return dict(pairs)


def _tuple(items: Any) -> tuple[Any, ...]:
    return items if isinstance(items, tuple) else (items,)


def _with_keys(code: bytes, keys: slice) -> Callable[[Any], None]:
    original = pickle._Unpickler.dispatch[code[0]]

    def load(unpickler: Any) -> None:
        _require_plain_keys(unpickler.stack[keys])
        original(unpickler)

    return load


def _as_class(saved: Any) -> Any:
    """A class inside another has been read as a call of `getattr`, and is now needed as a class."""
    if not (isinstance(saved, Record) and saved.name == GETATTR):
        return saved
    owner, name = saved.arguments
    return _record_class(f"{_as_class(owner).name}.{text(name)}"[:200])


def _with_class(code: bytes, place: int) -> Callable[[Any], None]:
    original = pickle._Unpickler.dispatch[code[0]]

    def load(unpickler: Any) -> None:
        unpickler.stack[place] = _as_class(unpickler.stack[place])
        original(unpickler)

    return load


class _Unpickler(pickle._Unpickler):  # only the pure-Python one lets us override opcodes
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    read: Callable[[int], bytes]
    append: Callable[[object], None]
    stack: list[Any]
    _unframer: Any

    def __init__(
        self, window: Window, source: Path, allowed: re.Pattern[str] | None, ids: list[Any]
    ) -> None:
        super().__init__(window, encoding="latin1")  # Python 2 wrote arrays as such strings
        self.window, self.source, self.allowed, self.ids = window, source, allowed, ids

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module.replace('__builtin__', 'builtins')}.{name}"[:200]
        known = {"collections.OrderedDict": _ordered_dict, "builtins.tuple": _tuple}
        if dotted == GETATTR:
            return self._member
        if self.allowed and dotted not in known and not self.allowed.fullmatch(dotted):
            raise CheckpointError(f"{self.source} is refused: its pickle calls for {dotted!r}")
        if dotted == "joblib.numpy_pickle.NumpyArrayWrapper":  # raw bytes follow it
            raise foreign_format(self.source, "a file of joblib")
        return known.get(dotted) or _record_class(dotted)

    def _member(self, owner: Any, name: str) -> Record:
        """A class inside a class is pickled as a call of `getattr`, and so may an enum's member."""
        if self.allowed and not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
            raise CheckpointError(f"{self.source} is refused: its pickle asks for {name[:200]!r}")
        return _record_class(GETATTR)(owner, name)

    def persistent_load(self, pid: Any) -> Any:
        self.ids.append(pid)
        return _record_class("persistent")(pid)

    def _build(self) -> None:
        """Only a record takes a state. An OrderedDict's is Torch's note of module versions."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], Record):
            self.stack[-1].state = state
        elif not isinstance(self.stack[-1], dict):
            raise ValueError("a state is given to what is no object")

    def _bytes(self, code: str) -> None:
        """A long string of bytes is left in its file."""
        (length,) = struct.unpack(code, self.read(struct.calcsize(code)))
        frame, window = self._unframer.current_frame, self.window
        if length < 1 << 16 or (frame and frame.tell() < len(frame.getbuffer())):
            self.append(self.read(length))
        elif window.at + length > window.end:
            raise EOFError
        else:
            self.append(Extent(self.source, window.at, length))
            window.seek(length, io.SEEK_CUR)

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BINBYTES[0]] = lambda self: self._bytes("<I")
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._bytes("<Q")
    dispatch[pickle.BYTEARRAY8[0]] = lambda self: self._bytes("<Q")
    dispatch[pickle.NEWOBJ[0]] = _with_class(pickle.NEWOBJ, -2)
    dispatch[pickle.NEWOBJ_EX[0]] = _with_class(pickle.NEWOBJ_EX, -3)
    dispatch[pickle.SETITEM[0]] = _with_keys(pickle.SETITEM, slice(-2, -1))
    dispatch[pickle.SETITEMS[0]] = _with_keys(pickle.SETITEMS, slice(0, None, 2))
    dispatch[pickle.DICT[0]] = _with_keys(pickle.DICT, slice(0, None, 2))
    dispatch[pickle.ADDITEMS[0]] = _with_keys(pickle.ADDITEMS, slice(None))
    dispatch[pickle.FROZENSET[0]] = _with_keys(pickle.FROZENSET, slice(None))


def unpickle(
    window: Window,
    source: Path,
    allowed: re.Pattern[str] | None = None,
    ids: list[Any] | None = None,
) -> Any:
    """Read one pickle, from where the window stands. Its persistent ids are added to `ids`."""
    with reading(source):
        return _Unpickler(window, source, allowed, [] if ids is None else ids).load()


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return unpickle(Window(file), path)


def text(name: object) -> str:
    """Require that a name from a pickle, which could be anything, is text."""
    if not isinstance(name, str):
        raise TypeError("a name is no text")
    return name


def attributes(state: Any) -> dict[Any, Any]:
    """An object's state is its `__dict__`, or that and its slots, or something of its own."""
    parts = state if isinstance(state, tuple) else (state,)
    if all(isinstance(each, dict | None) for each in parts):
        return {key: value for each in parts for key, value in (each or {}).items()}
    return {"state": state}
