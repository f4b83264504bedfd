"""What a warm process saves its ranks, and that it changes nothing else."""

import json
from dataclasses import replace

import pytest
from ranks.launching import calling

from sameloss.suite.run.catalogue import select

HUGE_PAGES = """
import mmap, re
from sameloss.suite.launch import huge_pages

def huge():
    return int(re.search(r"AnonHugePages: *(\\d+)", open("/proc/self/smaps_rollup").read())[1])

def filled():
    memory = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE)
    memory.write(b"x" * len(memory))
    return memory

try:
    with filled() as trial:
        assert not huge()
        trial.madvise(25)
except (OSError, AssertionError):
    raise SystemExit(3)
memory = filled()
for _ in range(huge_pages.PHASES_FIRST):
    huge_pages.count_a_phase()
before = huge()
huge_pages.count_a_phase()
print(before, huge() >= 6 << 10, memory[:] == b"x" * len(memory))
"""


def test_forks_share_the_shapes_that_dtensor_infers(python):
    done = python("-m", "ranks.forked_shapes", OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    first, second, kept_out = map(json.loads, done.stdout.splitlines())
    assert first["outputs"] == second["outputs"] == kept_out["outputs"]
    assert min(first["inferred"], kept_out["inferred"]) >= len(first["outputs"])
    assert second["inferred"] == 0


def test_a_call_and_a_planted_fault_keep_out_of_shared_caches(runner):
    (plain,) = select(["torch_cases*TestParity.test_one_process"])
    planted = replace(plain, plant="in_ranks:assert_no_shared_cache")
    for case in (calling("assert_no_shared_cache"), planted):
        result = runner.result(case)
        assert (result.status, result.message) == ("pass", "")


def test_memory_moves_to_huge_pages_only_in_a_long_run(python):
    done = python("-c", HUGE_PAGES)
    if done.returncode == 3:
        pytest.skip("this Linux gives huge pages always, or not on request")
    assert done.stdout == "0 True True\n", done.stderr
