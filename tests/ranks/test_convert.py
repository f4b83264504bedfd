"""`sameloss convert` and `inspect`, on checkpoints that the real frameworks wrote."""

import functools
import io
import json
import os
import pickle
import re
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from sameloss import Layout, MatchesReferee, Phase, Save, Scenario, Train
from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.convert import convert
from sameloss.common.checkpoint.formats.unpickling import Record, Window, unpickle
from sameloss.common.checkpoint.formats.views import Extent
from sameloss.common.checkpoint.manifest import Manifest, list_files
from sameloss.common.checkpoint.tensorfile import TensorFile
from sameloss.common.recording.journal import read_history
from sameloss.common.recording.state import tensor_shapes
from sameloss.common.spec.phase import Call
from sameloss.common.spec.scenario import Case, Holds
from sameloss.suite.scenarios.patterns import REFEREED

RELEASED_PORTABLE = Path(__file__).parents[1] / "released/portable-1"
WIDE = REFEREED.with_model(hidden=128)  # so that Paddle's pickles have strings that stay on disk
SAVERS = {
    "dcp": ("torch", Layout(2, 2, 1), Save()),
    "flex": ("paddle", Layout(2, 2, 1), Save(reshardable=True)),
    "fleet": ("paddle", Layout(2, 2, 2), Save()),
}


def kept(runner, name, check, framework):
    result = runner.result(Case(name, Scenario("saver", [check]).bound(framework)))
    assert (result.status, result.message) == ("pass", "")
    return next((runner.out / name).glob("1-*"))


@pytest.fixture(scope="module")
def saved(runner):
    @functools.cache
    def of(kind):
        framework, layout, save = SAVERS[kind]
        return kept(runner, kind, MatchesReferee(Phase(layout, WIDE, (Train(2), save))), framework)

    return of


@pytest.fixture
def source(saved, tmp_path, request):
    kind = getattr(request, "param", "dcp")
    return shutil.copytree(saved(kind) / "checkpoints", tmp_path / "my run")


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("kind", SAVERS)
def test_it_gives_what_the_ranks_held_bit_for_bit(saved, command, tmp_path, kind):
    status, output, _ = command("convert", saved(kind) / "checkpoints", tmp_path / "new/out put")
    assert (status, f"({kind})" in output) == (0, True)
    written = {
        k: v for file in tmp_path.glob("*/*/*.safetensors") for k, v in load_file(file).items()
    }
    held = read_history(saved(kind), SAVERS[kind][1]).at("saving")[0].tensors
    np.testing.assert_equal(written, {key: held[key] for key in tensor_shapes(WIDE)})
    for checkpoint in (tmp_path / "new/out put", saved(kind) / "checkpoints"):
        status, output, _ = command("inspect", checkpoint)
        assert status == 0
        # A flex checkpoint has the table as Paddle describes it, padded to equal shards.
        rows = 68 if (kind, checkpoint.name) == ("flex", "checkpoints") else 67
        assert re.search(rf"embed\.weight +float32 \[{rows}, 128\]", output)
        assert "Step 2, 16 samples consumed" in output
        assert "Integrity: whole" in output


@pytest.mark.parametrize("kind", SAVERS)
def test_it_streams(saved, tmp_path, kind):
    convert(saved(kind) / "checkpoints", tmp_path / "warm-up")
    tracemalloc.start()
    convert(saved(kind) / "checkpoints", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * sum(path.stat().st_size for path in (tmp_path / "out").iterdir())


def test_it_needs_no_framework(source, python):
    code = "import sys; from sameloss.suite.cli.main import main; assert main(sys.argv[1:]) == 0; "
    code += "assert not {'torch', 'paddle'} & set(sys.modules)"
    assert python("-c", code, "convert", source, source.parent / "out").returncode == 0


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def rewrite(folder, **changes):
    replace(Manifest.read(folder), **changes).write(folder)


def newer(folder):
    content = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**content, "format": 3}))


@pytest.mark.parametrize("kind", SAVERS)
def test_diff_finds_a_native_checkpoint_the_same_as_its_conversion(saved, command, tmp_path, kind):
    assert command("convert", saved(kind) / "checkpoints", tmp_path / "out")[0] == 0
    status, output, _ = command("diff", saved(kind) / "checkpoints", tmp_path / "out")
    assert (status, "Same: 112 tensors" in output) == (0, True), output
    other = saved("flex" if kind == "dcp" else "dcp") / "checkpoints"
    assert command("diff", other, tmp_path / "out")[0] == 1
    assert "Reshaped" not in command("diff", other, tmp_path / "out")[1]


@pytest.mark.parametrize("source", ["dcp", "flex"], indirect=True)
@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda at: shutil.rmtree(at.parent), "does not exist"),
        (lambda at: (shutil.rmtree(at.parent), at.parent.mkdir()), "is empty"),
        (shutil.rmtree, "which is not there"),
        (lambda at: largest(at).unlink(), "distcp is missing"),
        (lambda at: os.truncate(largest(at), 100), "is truncated"),
        (lambda at: flip(largest(at)), "fails its checksum"),
        (newer, "has format 3"),
        (lambda at: (at / "manifest.json").write_text("{"), "no sameloss manifest"),
        (lambda at: rewrite(at, recipe=WIDE.with_model(layers=3)), "does not match the model"),
        (lambda at: rewrite(at, recipe=WIDE.with_model(layers=1)), "does not match the model"),
        (lambda at: rewrite(at, recipe=WIDE.with_model(vocabulary=70)), ", 128], not [70, 128]"),
    ],
)
def test_damage_gets_one_line_and_leaves_no_target(source, command, spoil, told):
    spoil(source / "step-2")
    for arguments in (("convert", source, source.parent / "out"), ("inspect", source)):
        status, _, error = command(*arguments)
        assert (status, error.count("\n")) == (2, 1)
        assert told in error
    assert {path.name for path in source.parent.iterdir()} <= {source.name}


def test_a_target_is_replaced_only_when_asked_and_only_if_it_is_a_checkpoint(
    source, command, tmp_path
):
    out, photos = tmp_path / "out", tmp_path / "photos"
    photos.mkdir()
    (photos / "cat.png").touch()
    assert command("convert", source, out)[0] == 0
    assert "exists" in command("convert", source, out)[2]
    assert command("convert", source, out, "--force")[0] == 0
    assert command("convert", source, photos, "--force")[0] == 2
    assert "overlaps" in command("convert", source, source, "--force")[2]
    assert (photos / "cat.png").exists()
    assert command("convert", out, tmp_path / "copy")[0] == 0


@pytest.mark.parametrize(
    "name",
    [
        "out/notes",
        "out/extra/notes",
        ".out.partial/notes",
        ".out.partial/manifest.json",
        ".out.old/a",
        ".out.old/model.safetensors",
    ],
)
def test_force_deletes_no_file_of_the_users(command, tmp_path, name):
    assert command("convert", RELEASED_PORTABLE, tmp_path / "out")[0] == 0
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    status, _, error = command("convert", RELEASED_PORTABLE, tmp_path / "out", "--force")
    assert (status, f"did not write {mine}" in error, mine.read_text()) == (2, True, "mine")
    mine.unlink()
    assert command("convert", RELEASED_PORTABLE, tmp_path / "out", "--force")[0] == 0


@pytest.mark.parametrize("name", ["extra/note.txt", "manifest.json"])
def test_force_replaces_no_file_that_the_user_rewrote(command, tmp_path, name):
    out = shutil.copytree(RELEASED_PORTABLE, tmp_path / "out")
    (out / name).write_text("{}")
    assert command("convert", RELEASED_PORTABLE, out, "--force")[0] == 2
    assert (out / name).read_text() == "{}"


@pytest.mark.parametrize("name", [".out.partial", ".out.old"])
def test_a_link_is_not_taken_for_a_leftover(command, tmp_path, name):
    kept = shutil.copytree(RELEASED_PORTABLE, tmp_path / "kept")
    (tmp_path / name).symlink_to(kept)
    assert command("convert", RELEASED_PORTABLE, tmp_path / "out")[0] == 2
    assert list_files(kept) == list_files(RELEASED_PORTABLE)


KILLED = """
import os, signal, sys
from sameloss.suite.cli.main import main

def strike(event, arguments):
    if event == "open" and str(arguments[0]).endswith("optimizer.safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(strike)
main(sys.argv[1:])
"""


def test_a_killed_conversion_leaves_no_target_and_can_be_repeated(source, command, python):
    before, out = list_files(source), source.parent / "out"
    assert python("-c", KILLED, "convert", source, out).returncode == -9
    assert not out.exists()
    assert command("convert", source, out)[0] == 0
    assert sorted(path.name for path in source.parent.iterdir()) == ["my run", "out"]
    assert list_files(source) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("dcp", ".metadata"),
        ("flex", "0.metadata"),
        ("flex", "0_0.distcp"),
        ("fleet", "rank-0.pdopt"),
    ],
    indirect=["source"],
)
def test_a_pickle_is_never_run(source, command, tmp_path, name):
    folder = source / "step-2"
    (folder / name).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    rewrite(folder, files={k: v for k, v in list_files(folder).items() if k != "manifest.json"})
    for arguments in (("convert", source, tmp_path / "out"), ("inspect", source)):
        status, _, error = command(*arguments)
        assert (status, "is truncated or damaged" in error) == (2, True)
    assert not (tmp_path / "sprung").exists()


def test_long_strings_stay_in_their_file(tmp_path):
    content = pickle.dumps([b"x" * 100_000, b"short"], protocol=4)
    long, short = unpickle(Window(io.BytesIO(content)), tmp_path)
    assert (short, type(long)) == (b"short", Extent)
    assert content[long.offset : long.offset + long.length] == b"x" * 100_000


@pytest.mark.parametrize(
    ("framework", "kind"), [("torch", "dcp"), ("torch", "dcp_by_rank"), ("paddle", "flex")]
)
def test_anyones_checkpoint_can_be_inspected(runner, command, framework, kind):
    phase = Phase(Layout(dp=2), REFEREED, [Call(f"in_ranks:save_plain_{kind}")])
    folder = kept(runner, f"plain-{kind}", Holds(phase), framework) / "checkpoints/plain"
    status, output, _ = command("inspect", folder)
    assert status == 0
    assert re.search(r"table +float32 \[7, 5\]", output)
    assert re.search(r"half +bfloat16 \[3\]", output)
    assert "Integrity: whole" in output
    assert ("checksums match" in output) == (framework == "torch")
    tensors = formats.read(folder, formats.recognise(folder)).tensors
    np.testing.assert_array_equal(tensors["table"].read(), np.arange(35).reshape(7, 5))
    (mapping := folder.parent / "mapping.toml").write_text('files.model = ""')
    assert command("convert", folder, folder.parent / "out", "--mapping", mapping)[0] == 0
    converted = TensorFile(folder.parent / "out/parameters.safetensors")
    np.testing.assert_array_equal(converted["parameters/table"], np.arange(35).reshape(7, 5))

    shard = max(folder.glob("*.distcp"))
    os.truncate(shard, shard.stat().st_size - 20)
    assert "truncated" in command("inspect", folder)[2]
    shard.unlink()
    assert f"{shard.name} is missing" in command("inspect", folder)[2]


@pytest.mark.parametrize("name", [".out.old", ".out.partial"])
def test_a_source_is_not_taken_for_a_leftover(source, command, tmp_path, name):
    moved = source.rename(tmp_path / name)
    assert "overlaps" in command("convert", moved, tmp_path / "out")[2]
    assert command("inspect", moved)[0] == 0


def test_an_enum_member_as_early_python_3_11_pickles_it_stays_inert(tmp_path):
    content = b"cbuiltins\ngetattr\n(cformats\nEncoding\nV__new__\ntR."
    member = unpickle(Window(io.BytesIO(content)), tmp_path)
    assert member.arguments[1] == "__new__"
    assert isinstance(member(), Record)
