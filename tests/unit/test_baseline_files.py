"""A baseline's file is a user's input, and `--record` must harm no other file."""

import base64
import json
import os
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sameloss.common.checkpoint import manifest
from sameloss.common.errors import UsageError
from sameloss.common.state.regions import Region
from sameloss.common.state.sketches import sketch
from sameloss.suite.check.baseline import files
from sameloss.suite.check.baseline.folding import fold
from sameloss.suite.live import summaries

SAMPLE = Path(__file__).parents[1] / "released/baseline-1.json"
TEXT = SAMPLE.read_bytes()


def signed(**changes):
    content = json.loads(TEXT) | changes
    del content["sha256"]
    return json.dumps(content | {"sha256": manifest.digest(content)}).encode()


def with_model(data):
    return signed(model=[base64.b64encode(zlib.compress(data)).decode()])


def without_a_layer():
    model = files.read(SAMPLE).model
    del model.layers["conv"]
    return with_model(msgspec.msgpack.encode(model))


def huge(path):
    path.touch()
    os.truncate(path, 10**10)


BAD = {
    "cut": (lambda: TEXT[:-200], "cut or edited"),
    "edited": (lambda: TEXT.replace(b'"loss": 1', b'"loss": 2', 1), "fails its own checksum"),
    "conflict": (lambda: TEXT.replace(b' "steps"', b'<<<<<<< HEAD\n "steps"'), "cut or edited"),
    "newer": (lambda: signed(format=2), "has format 2"),
    "no format": (lambda: signed(format="1"), "damaged"),
    "pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "empty": (lambda: b"", "no baseline"),
    "results": (SAMPLE.with_name("results-1.json").read_bytes, "no baseline"),
    "pickle": (lambda: b"\x80\x04cos\nabort\n(tR.", "no baseline"),
    "nested": (lambda: b"[" * 100_000, "no baseline"),
    "no steps": (lambda: signed(steps=[]), "damaged"),
    "unpacks to more": (lambda: with_model(bytes(files.MAX_BYTES + 1)), "damaged"),
    "inconsistent": (without_a_layer, "a layer that it lacks"),
}
SPECIAL = {
    "huge": (huge, "over 32 MB"),
    "folder": (Path.mkdir, "no regular file"),
    "pipe": (os.mkfifo, "no regular file"),
    "broken link": (lambda path: path.symlink_to("nowhere"), "cannot read"),
}


@pytest.fixture
def refusal(command, tmp_path, monkeypatch):
    """Gives the line with which `check` refuses, before it starts the trainer or makes a file."""
    monkeypatch.chdir(tmp_path)

    def run(*options):
        before = sorted(os.listdir())
        status, out, error = command("check", *options, "--", "touch", "started")
        assert (status, out, error.count("\n"), sorted(os.listdir())) == (2, "", 1, before)
        return error

    return run


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_neither_used_nor_replaced(refusal, name):
    content, said = BAD[name][0](), BAD[name][1]
    Path("file").write_bytes(content)
    assert said in refusal("--baseline", "file")
    assert "replaces only a baseline" in refusal("--record", "file")
    assert Path("file").read_bytes() == content


@pytest.mark.parametrize("name", SPECIAL)
def test_what_is_no_small_file_is_neither_read_nor_replaced(refusal, name):
    make, said = SPECIAL[name]
    make(Path("file"))
    assert said in refusal("--baseline", "file")
    assert "replaces only a baseline" in refusal("--record", "file")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--baseline missing", "cannot read missing"),
        ("--record missing/file", "there is no folder"),
        ("--record results", "its own files"),
        ("--record report.html --out .", "its own files"),
        ("--record file --dir file", "its own files"),
        ("--exact", "needs --baseline"),
        ("--record file --exact", "needs --baseline"),
        ("--record file --baseline file", "cannot go together"),
        ("--record file --against true", "cannot go together"),
        ("--record file --thorough", "stops no command"),
        ("--record file --steps 1", "2 --steps or more"),
        ("--record file --ignore loss", "give --ignore to --baseline"),
        ("--baseline file --losses-only", "--losses-only"),
        ("--baseline file --steps 3", "takes no --steps"),
    ],
)
def test_options_that_do_not_fit(refusal, options, said):
    assert said in refusal(*options.split())


def test_the_released_sample_opens_and_is_written_back_the_same(tmp_path):
    baseline = files.read(SAMPLE)
    assert baseline.environment["framework"].startswith("Torch 2.13")
    assert (len(baseline.steps), len(baseline.model.steps), len(baseline.model.start)) == (
        11,
        3,
        22,
    )
    files.write(tmp_path / "copy", baseline)
    assert files.read(tmp_path / "copy") == baseline


def test_the_summaries_are_still_those_of_format_1():
    values = np.arange(20_000, dtype="float32")
    assert fold(sketch(values))[[0, 1, 31]] == pytest.approx(
        [157612.3, 40391.0, -304359.2], rel=1e-5
    )
    shards = [(each, Region.all_of(each.shape)) for each in (values[:10], values)]
    assert summaries.fingerprints(summaries.ARRAYS, shards) == [
        14361609810165628928,
        9563893348654084096,
    ]
    assert (
        summaries.by_sample(summaries.ARRAYS, values.reshape(4, -1)).total == 15762571421412948621
    )


def test_the_sums_give_the_distance_of_any_two_tensors():
    random = np.random.RandomState(0)
    gaps = [random.randn(size) for size in (2, 31, 509, 20_000) for _ in range(25)]
    gaps += [np.ones(509), np.ones(50_900), np.eye(100)[7], np.eye(100)[7] - np.eye(100)[39]]
    shares = [np.linalg.norm(fold(sketch(gap))) / np.linalg.norm(gap) for gap in gaps]
    assert 0.6 < min(shares) < max(shares) < 1.6


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b""])
def test_other_line_endings_do_no_harm(tmp_path, ending):
    (tmp_path / "file").write_bytes(TEXT.replace(b"\n", ending))
    assert files.read(tmp_path / "file") == files.read(SAMPLE)


@settings(max_examples=25)
@given(st.integers(0, len(TEXT) - 1), st.binary(max_size=3), st.integers(0, 3))
def test_any_damage_is_refused_or_changes_nothing(tmp_path_factory, at, new, removed):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(TEXT[:at] + new + TEXT[at + removed :])
    try:
        baseline = files.read(path)
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert baseline == files.read(SAMPLE)


def test_a_file_that_appears_during_the_runs_is_kept(tmp_path):
    files.require_replaceable(path := tmp_path / "file")
    path.write_text("mine")
    with pytest.raises(UsageError, match="replaces only a baseline"):
        files.write(path, files.read(SAMPLE))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_a_failed_write_leaves_the_old_baseline(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "file").write_bytes(TEXT)
    monkeypatch.setattr(Path, "rename", full)
    with pytest.raises(UsageError, match="No space left"):
        files.write(path, msgspec.structs.replace(files.read(SAMPLE), dtype="float16"))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [TEXT]


def test_a_link_to_a_baseline_stays_a_link(tmp_path):
    (tmp_path / "file").write_bytes(TEXT)
    (link := tmp_path / "link").symlink_to("file")
    files.write(link, msgspec.structs.replace(files.read(SAMPLE), dtype="float16"))
    assert link.is_symlink() and files.read(tmp_path / "file").dtype == "float16"
