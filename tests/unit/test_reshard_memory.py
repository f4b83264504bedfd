"""`reshard` refuses a run that the free memory cannot hold."""

import re
from types import SimpleNamespace

import pytest

from sameloss.suite.launch import memory

GIB = 1 << 30
V2 = {
    "cgroup": "0::/job/step\n",
    "mountinfo": "1 0 0:1 / {0} rw shared:4 - cgroup2 cgroup2 rw\n",
    "job/step/memory.max": "max",
    "job/memory.max": 3 * GIB,
    "job/memory.current": 2 * GIB,
    "job/memory.stat": f"anon 1\ninactive_file {GIB // 4}\nactive_file {GIB // 4}\n",
}
V1_IN_A_CONTAINER = {
    "cgroup": "4:memory:/docker/a\n1:cpu:/\n0::/\n",
    "mountinfo": "1 0 0:1 /docker/a {0} rw - cgroup cgroup rw,memory\n",
    "memory.limit_in_bytes": 3 * GIB,
    "memory.usage_in_bytes": 2 * GIB,
    "memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB // 2}\n",
}


@pytest.fixture
def refusal(command, monkeypatch, tmp_path):
    """The GiB that `reshard` says it needs and has, on a machine with those files."""
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "MOUNTS", tmp_path / "mountinfo")
    monkeypatch.setattr("sameloss.suite.cli.reshard.execute", lambda *_, **__: 0)

    def ask(words, available, files=None, in_memory=False):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
        kind = "tmpfs" if in_memory else "ext4"
        mounts = [SimpleNamespace(mountpoint="/", fstype=kind)]
        monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text).format(tmp_path))
        status, _, error = command("reshard", *words.split())
        figures = [float(figure) for figure in re.findall(r"([\d.]+) GiB", error)]
        assert status == (2 if figures else 0), error
        return figures

    return ask


@pytest.mark.parametrize(
    ("files", "free"), [({}, 8), (V2, 1.5), (V1_IN_A_CONTAINER, 1.5)], ids=["none", "v2", "v1"]
)
def test_the_least_of_the_machine_and_its_cgroups_counts(refusal, files, free):
    need, told = refusal("torch:1_1_1 paddle:1_1_1 --hidden 1024", 8 * GIB, files)
    assert (need > 8, told) == (True, free)
    assert not refusal("torch:1_1_1 paddle:1_1_1", 8 * GIB, files)


# The peak of the proportional set sizes of all the run's processes, in MiB, on CPU.
@pytest.mark.parametrize(
    ("words", "measured"),
    [
        ("torch:1_1_1 torch:1_1_1", 358),
        ("torch:2_2_1 paddle:1_2_1", 787),
        ("torch:1_1_1 torch:1_1_1 --hidden 384", 1579),
        ("torch:1_2_1 paddle:2_1_1 --hidden 128 --layers 4 --steps 40", 1870),
        ("paddle:1_1_4 paddle:1_1_4 --hidden 256 --steps 2", 1247),
        ("torch:1_1_1 torch:1_1_1 --layers 1 --heads 1 --length 1200 --steps 2", 913),
        ("torch:1_1_1 torch:1_1_1 --vocabulary 20000 --length 96 --hidden 16 --steps 2", 977),
        ("torch:1_1_1 torch:1_1_1 --hidden 128 --heads 1 --length 256 --layers 8 --steps 1", 1337),
    ],
)
def test_the_estimate_is_a_little_over_what_was_measured(refusal, words, measured):
    need, _ = refusal(words, 0)
    assert measured < need * 1024 < 1.5 * measured


def test_a_temporary_folder_in_memory_counts(refusal):
    words = "torch:1_1_1 torch:1_1_1 --hidden 384"
    assert refusal(words, 0, in_memory=True)[0] > refusal(words, 0)[0]
