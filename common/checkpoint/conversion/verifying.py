"""Verifies a source's checksums in another thread, while its tensors are being copied."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import View


@contextmanager
def verifying_aside(tensors: Iterable[StoredTensor]) -> Iterator[Future[None]]:
    """Verify the records that these tensors lie in. Their reading no longer waits for that."""
    arrays = (shard.array for tensor in tensors for shard in tensor.shards)
    records = dict.fromkeys(each.extent for each in arrays if isinstance(each, View))
    unchecked = [replace(each) for each in records if each.crc is not None and not each.is_verified]
    for each in records:
        each.is_verified = True
    is_over = Event()

    def verify() -> None:
        for record in unchecked:
            for _ in record.blocks(0, record.length):
                if is_over.is_set():
                    return

    with ThreadPoolExecutor(1) as background:
        try:
            yield background.submit(verify)
        finally:
            is_over.set()
