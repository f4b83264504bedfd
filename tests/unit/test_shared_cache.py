"""The cache that forked ranks share may forget a value, but never gives a wrong one."""

from sameloss.suite.worker.shared_cache import SLOT_BYTES, SharedCache


def test_a_key_gets_its_own_value_or_none():
    cache = SharedCache(slots=1)
    assert cache.get(b"") is None
    cache.put(b"first", b"a long value")
    assert (cache.get(b"first"), cache.get(b"second")) == (b"a long value", None)
    cache.put(b"second", b"short")
    assert (cache.get(b"first"), cache.get(b"second")) == (None, b"short")


def test_a_value_that_is_too_large_is_dropped():
    cache = SharedCache(slots=1)
    cache.put(b"small", b"kept")
    cache.put(b"large", bytes(SLOT_BYTES))
    assert (cache.get(b"small"), cache.get(b"large")) == (b"kept", None)


def test_a_write_that_was_cut_short_is_not_read():
    cache = SharedCache(slots=1)
    cache.put(b"key", b"new value")
    written = cache._memory[:].rstrip(b"\0")
    for end in range(len(written)):
        cache.put(b"other", b"old stuff")
        cache._memory[:end] = written[:end]
        assert cache.get(b"key") is None
