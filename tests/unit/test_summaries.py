"""The exact summaries of tensors, in NumPy."""

import math
import tracemalloc

import numpy as np
import pytest
from sharded import spans, tensor, tiling

from sameloss.common.state import fingerprints
from sameloss.common.state.fingerprints import MODULUS
from sameloss.common.state.regions import Region
from sameloss.suite.live import summaries
from sameloss.suite.live.summaries import ARRAYS

# The first ones are small enough for each element to be a word.
SHAPES = [(), (1,), (37,), (7, 5), (40_001,), (301, 203), (31, 17, 67), (2, 3, 9001)]
TYPES = ["?", "i1", "f2", "f4", "i8", "c8", "c16", "U3"]


@pytest.fixture(autouse=True)
def short_cuts(monkeypatch):
    """So that small tensors are cut as large ones are. It must change no value."""
    monkeypatch.setattr(fingerprints, "_ROWS", 3)
    monkeypatch.setattr(fingerprints, "_HASHED_AT_ONCE", 5000)
    fingerprints._plan.cache_clear()
    yield
    fingerprints._plan.cache_clear()


def mark(values):
    return summaries.fingerprints(ARRAYS, [(values, Region.all_of(values.shape))])[0]


def strided(values):
    """The same values in the same order, with another shape and strides."""
    rows = next(n for n in (7, 5, 3, 2, 1) if values.size % n == 0)
    return np.asfortranarray(values.reshape(rows, -1))


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 99), ("f4", 9999), ("f2", 40_001), ("f8", 5000)]
)
def test_a_fingerprint_is_the_sum_that_its_module_describes(dtype, size):
    values = tensor((size,), dtype, np.random.default_rng(0))
    keys = fingerprints._keys(0, 2**15 + 100).tolist()
    if values.nbytes <= 2**15:
        terms = (word * keys[i] for i, word in enumerate(values.view("i4").tolist()))
    else:
        words = np.frombuffer(values.tobytes() + bytes(-values.nbytes % 8), "i8")
        words = (words.view("i4") if values.itemsize == 8 else words).tolist()
        terms = (word * keys[i % 1024] * keys[2**15 + i // 1024] for i, word in enumerate(words))
    assert mark(values) == sum(terms) % MODULUS


@pytest.mark.parametrize("dtype", TYPES)
def test_summaries_add_up_over_any_shards(dtype):
    random = np.random.default_rng(1)
    for shape in 2 * SHAPES:
        values = tensor(shape, dtype, random)
        shards = [(strided(r.cut(values)), r) for r in tiling(shape, random, transposes=False)]
        assert sum(summaries.fingerprints(ARRAYS, shards)) % MODULUS == mark(values)
        totals, counts = zip(*summaries.unordered(ARRAYS, [v for v, _ in shards]), strict=True)
        assert [(sum(totals) % MODULUS, sum(counts))] == summaries.unordered(ARRAYS, [values])


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_a_file_gives_the_same_fingerprint_in_any_blocks(dtype):
    random = np.random.default_rng(2)
    for shape in SHAPES:
        values, total = np.abs(tensor(shape, "f8", random) % 200).astype(dtype), 0
        for region in tiling(shape, random):
            flat = region.cut(values).reshape(-1)
            blocks = (flat[a:b] for a, b in spans(flat.size, random) if a < b)
            total += fingerprints.fingerprint(blocks, region)
        assert total % MODULUS == mark(values)


def test_tensors_that_share_the_work_keep_their_own_fingerprints():
    random = np.random.default_rng(3)
    tensors = [tensor(s, d, random) for s in 3 * SHAPES for d in ("f2", "f4", "i4")]
    tensors += [tensor((37,), "f4", random) for _ in range(300)]
    shards = [(each, Region.all_of(each.shape)) for each in tensors]
    assert summaries.fingerprints(ARRAYS, shards) == list(map(mark, tensors))


@pytest.mark.parametrize("dtype", TYPES)
def test_zeros_give_0_and_any_one_bit_shows(dtype):
    random = np.random.default_rng(4)
    for size in (5, 40_001):
        values = np.zeros(size, dtype)
        assert mark(values) == 0
        raw = values.view(np.uint8)
        for bit in [*range(-32, 32), *random.integers(0, 8 * len(raw), 16)]:
            raw[bit // 8] = 1 << bit % 8
            assert mark(values) != 0
            raw[bit // 8] = 0


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("width", [8, 256, 1024])
def test_the_usual_mistakes_show(dtype, width):
    drawn = tensor((width, width), "f4", np.random.default_rng(5))
    for values in (drawn.astype(dtype), np.eye(width, k=1, dtype=dtype)):
        swapped = values[[4, 1, 2, 3, 0, *range(5, width)]]
        halves = [np.roll(values, width // 2, axis) for axis in (0, 1)]
        marks = [mark(each) for each in (values, swapped, *halves, -values, 2 * values, values.T)]
        assert len(set(marks)) == len(marks)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 4), ("f8", 4), ("f8", 9999)])
def test_two_flipped_signs_do_not_cancel_in_a_small_tensor_or_in_float64(dtype, size):
    values = np.ones(size, dtype)
    before, values[[1, size // 2 | 1]] = mark(values), -1
    assert mark(values) != before


def test_only_a_cut_of_a_strided_tensor_is_copied():
    values = np.ones((2, 1 << 20), np.float32)[:, ::2]
    tracemalloc.start()
    mark(values), summaries.unordered(ARRAYS, [values]), summaries.by_sample(ARRAYS, values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2


def test_unordered_sees_values_and_neither_their_order_nor_padding():
    random = np.random.default_rng(6)
    values = tensor((9999,), "f4", random)
    padded, traded = np.append(random.permutation(values), np.zeros(5, "f4")), values.copy()
    traded.view("i4")[:2] += (1, -1)
    first, same, *others = summaries.unordered(ARRAYS, [values, padded, traded, -values])
    assert first == same
    assert first.count == 9999
    assert first not in others


@pytest.mark.parametrize("shape", [(6,), (6, 33), (6, 2, 20_000)])
def test_a_batch_is_a_set_of_samples(shape):
    tokens = np.random.default_rng(7).integers(-100, 50_000, shape)
    whole = summaries.by_sample(ARRAYS, tokens)
    assert summaries.by_sample(ARRAYS, tokens[::-1].astype("i4")) == whole
    one, rest = (summaries.by_sample(ARRAYS, part) for part in (tokens[:1], tokens[1:]))
    assert ((one.total + rest.total) % MODULUS, one.count + rest.count) == whole
    assert summaries.by_sample(ARRAYS, ~tokens) != whole
    if len(shape) > 1:
        assert summaries.by_sample(ARRAYS, tokens[..., ::-1]) != whole
        tokens[[0, 1], -1] = tokens[[1, 0], -1]
        assert summaries.by_sample(ARRAYS, tokens) != whole


def test_samples_are_the_same_in_every_layout():
    random = np.random.default_rng(8)
    for shape in 2 * SHAPES:
        shards, expected = [], []
        for dtype in ("f2", "f8", "i1", "?"):
            values = tensor(shape, dtype, random)
            shards += [(strided(r.cut(values)), r) for r in tiling(shape, random, transposes=False)]
            places = range(0, values.size, math.ceil(values.size / 8))
            expected += [(place, float(values.flat[place])) for place in places]
        found = [pair for each in summaries.samples(ARRAYS, shards, 8) for pair in each.items()]
        assert sorted(found) == sorted(expected)
