"""A cache in memory, which a process shares with all its later forks."""

import hashlib
import mmap
import struct

SLOT_BYTES = 512
_HEADER = struct.Struct("16sH")  # a digest of the key and the value, and the value's length
_takes_part = True


def keep_out() -> None:
    """Stop this process from reading or writing any shared cache.

    Call it before running code that may change the framework, such as a planted fault. A cache
    could hide that change here, or carry it to another case.
    """
    global _takes_part
    _takes_part = False


def takes_part() -> bool:
    return _takes_part


class SharedCache:
    """Keeps small values under their keys, and may forget any of them.

    Each key has one slot, and a later key may take it. There is no lock, since a rank may be killed
    at any moment. So a reader trusts a slot only if its digest fits both the key and the value. The
    memory has no name, and is freed when the last process ends.
    """

    def __init__(self, slots: int = 1 << 16) -> None:
        self._slots, self._memory = slots, mmap.mmap(-1, slots * SLOT_BYTES)

    def get(self, key: bytes) -> bytes | None:
        start = self._start(key)
        slot = self._memory[start : start + SLOT_BYTES]
        digest, length = _HEADER.unpack_from(slot)
        value = slot[_HEADER.size :][:length]
        return value if digest == _digest(_digest(key) + value) else None

    def put(self, key: bytes, value: bytes) -> None:
        """Store a value, unless it is too large for a slot."""
        if _HEADER.size + len(value) <= SLOT_BYTES:
            start = self._start(key)
            slot = _HEADER.pack(_digest(_digest(key) + value), len(value)) + value
            self._memory[start : start + len(slot)] = slot

    def _start(self, key: bytes) -> int:
        return int.from_bytes(_digest(key), "little") % self._slots * SLOT_BYTES


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
