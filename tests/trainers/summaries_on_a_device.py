"""Asserts that a framework's tensors give NumPy's summaries, on the host and on devices.

Arguments: the framework, and the devices, such as `cuda:0` or `testdevice:0 testdevice:1`. With
`cpu`, the code for devices runs on the CPU's tensors too. Status 77 means that it cannot run here.
"""

import contextlib
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # a Python may lack sameloss
from sharded import tiling

from sameloss.common.state.dtypes import recast
from sameloss.common.state.fingerprints import MOST_ADDED
from sameloss.common.state.regions import Region
from sameloss.suite.live import summaries
from sameloss.suite.live.summaries import ARRAYS

name, devices = sys.argv[1], sys.argv[2:]
if not importlib.util.find_spec(name):
    print(f"Skipped: {sys.executable} has no {name}.")
    sys.exit(77)
framework = importlib.import_module(name)
backend = importlib.import_module(f"sameloss.{name}_cases.backend.live.integers")
is_torch, kind = name == "torch", devices[0].partition(":")[0]
if (
    kind in ("cuda", "gpu")
    and not (framework if is_torch else framework.device).cuda.device_count()
):
    print(f"Skipped: {name} sees no GPU.")
    sys.exit(77)
SHAPES = [(), (37,), (7, 5), (40_001,), (301, 203), (31, 17, 67), (128, 256), (128, 256)]
# The types, each with the one in which NumPy holds its bits.
TYPES = {each: each for each in ("bool", "int8", "float16", "float32", "int64", "float64")}
TYPES |= {"bfloat16": "int16", "float8_e4m3fn": "uint8", "complex64": "complex64"}
TYPES |= {"complex128": "complex128"}
random = np.random.default_rng(0)


def drawn(shape, dtype):
    values = np.asarray(random.integers(-3, 100, shape) * (1 + 1j if "complex" in dtype else 1.01))
    if dtype == "bfloat16":
        return recast(values, "float64", dtype).view("int16")
    return np.asarray(abs(values) if "float8" in dtype else values).astype(TYPES[dtype])


def placed(array, dtype, device):
    """Copy to the device, as it lies or strided, and maybe after one other element."""
    is_strided = array.ndim == 2 and random.random() < 0.5
    stored, skipped = (array.T if is_strided else array), int(random.integers(2))
    flat = np.concatenate([np.zeros(skipped, array.dtype), stored.reshape(-1)])
    flat = flat.view(f"i{flat.itemsize}") if flat.dtype.kind in "fi" and flat.itemsize > 1 else flat
    flat = flat.view("uint8") if flat.itemsize == 1 else flat
    sent = framework.tensor(flat, device=device) if is_torch else on_paddles(flat, device)
    tensor = sent[skipped:].reshape(stored.shape)
    return (tensor.T if is_strided else tensor).view(getattr(framework, dtype))


def on_paddles(flat, device):
    framework.set_device(device)
    return framework.to_tensor(flat)


def all_summaries(source, shards):
    values = [each for each, _ in shards]
    batches = [each for each in values if len(each.shape)][::5]
    return {
        "fingerprints": summaries.fingerprints(source, shards),
        "unordered": summaries.unordered(source, values),
        "by_sample": [summaries.by_sample(source, each) for each in batches],
    }


def as_numbers(array, dtype):
    if dtype == "bfloat16":
        return recast(array.view("uint16"), dtype, "float32")
    if "float8" in dtype:  # only positive ones are drawn
        return np.where(array < 8, array / 512, (8 + array % 8) * 2.0 ** (array // 8 - 10.0))
    return array


def compare(source, devices):
    for dtype in TYPES:
        arrays = []
        for shape in SHAPES:
            values = drawn(shape, dtype)
            regions = [Region.all_of(shape), *list(tiling(shape, random, transposes=False))[:3]]
            arrays += [(region.cut(values), region) for region in regions if region.size]
        ours = [(placed(a, dtype, str(random.choice(devices))), r) for a, r in arrays]
        numbers = [(as_numbers(array, dtype), region) for array, region in arrays]
        expected = all_summaries(ARRAYS, arrays) | {
            "samples": summaries.samples(ARRAYS, numbers, 8)
        }
        layouts = [(each.is_contiguous(), each.data_ptr()) for each, _ in ours]
        with autocast():
            found = all_summaries(source, ours) | {"samples": summaries.samples(source, ours, 8)}
        for summary, each in expected.items():
            assert found[summary] == each, f"{summary} of {dtype} on {devices}"
        assert layouts == [(each.is_contiguous(), each.data_ptr()) for each, _ in ours]


def autocast():
    if is_torch:
        return framework.autocast(kind, framework.bfloat16)
    if kind == "cpu":
        return contextlib.nullcontext()
    framework.set_device(devices[0])
    return framework.amp.auto_cast(level="O2", dtype="bfloat16")


def large_shards():
    """Each has more than one cut. The second is strided, and the third is half of each row."""
    array = random.integers(0, 2**31, (2100, 4100), np.int32)
    tensor = (
        framework.tensor(array, device=devices[0]) if is_torch else on_paddles(array, devices[0])
    )
    regions = [Region.all_of(array.shape), Region((2100, 8200), (0, 4100), array.shape)]
    arrays, tensors = (
        [(each, regions[0]), (each.T, regions[0]), (each, regions[1])] for each in (array, tensor)
    )
    assert summaries.fingerprints(backend, tensors) == summaries.fingerprints(ARRAYS, arrays)
    assert summaries.samples(backend, tensors, 7) == summaries.samples(ARRAYS, arrays, 7)
    return tensors


def sent_by(summarise, *arguments):
    counter = importlib.import_module(f"{name}_testdevice").sent_to_host
    before = counter()
    summarise(*arguments)
    return tuple(b - a for a, b in zip(before, counter(), strict=True))


compare(backend, ["cpu"])
if kind == "cpu":
    on_cpu = backend.OnDevice(framework.device("cpu") if is_torch else framework.CPUPlace())
    compare(SimpleNamespace(integers=lambda _: on_cpu), devices)
else:
    compare(backend, [*devices, *devices, "cpu"])
    shards = large_shards()
    first = shards[0][0]
if kind == "testdevice":
    assert sent_by(first.cpu) == (2100 * 4100 * 4, 1)  # so the counter works
    for summarise, *arguments in [
        (summaries.fingerprints, shards),
        (summaries.samples, shards, 8),
        (summaries.unordered, [first, first[:9]]),
        (summaries.by_sample, first),
    ]:
        sent, copies = sent_by(summarise, backend, *arguments)
        assert sent < 1000 and copies == 1, (summarise.__name__, sent, copies)
if kind == "cuda":
    framework.cuda.reset_peak_memory_stats()
    before = framework.cuda.memory_allocated()
    all_summaries(backend, shards)
    added = framework.cuda.max_memory_allocated() - before
    print(f"The summaries added {added >> 20} MiB.")
    assert added <= MOST_ADDED
print(f"{name} gives NumPy's summaries on {' and '.join(devices)}.")
