"""How `check` follows the files in `{dir}`."""

import json
import os
import time

import numpy as np
import pytest

from sameloss.suite.check.recording import Form
from sameloss.suite.check.request import FIRST_SAVE_LIMIT, Request
from sameloss.suite.check.runner import inotify, saves
from sameloss.suite.check.runner.changes import Changes
from sameloss.suite.check.runner.copying import Copy
from sameloss.suite.check.runner.saved_files import read_files
from sameloss.suite.check.runner.saves import Saves
from sameloss.suite.check.runner.schedule import Schedule


def files_looked_at(folder, count, monkeypatch):
    calls, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: calls.append(a) or stat(*a, **k))
    watching = Saves(folder)
    for step in range(1, count + 1):
        (folder / f"step-{step}").mkdir()
        np.save(folder / f"step-{step}/weights.npy", [step])
        watching.look(step)
    watching.close()
    assert [save.paths for save in watching.found] == [
        (f"step-{step}/weights.npy",) for step in watching.checkpoints
    ]
    assert len(watching.checkpoints) == count
    return len(calls)


def test_the_cost_is_linear_in_the_checkpoints_that_are_kept(tmp_path_factory, monkeypatch):
    few, many = (files_looked_at(tmp_path_factory.mktemp("d"), n, monkeypatch) for n in (100, 400))
    assert many < 5 * few


def test_an_old_file_among_many_is_seen_to_change(tmp_path):
    changes = Changes(tmp_path)
    changes.look()
    for number in range(200):
        (tmp_path / str(number)).write_text("a")
    assert len(changes.look()) == 200
    (tmp_path / "0").write_text("ab")
    assert (list(changes.look()), changes.look()) == (["0"], {})
    changes.close()


def test_writes_that_the_kernel_does_not_report_are_seen_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(inotify.Watch, "read", lambda _: ())  # as with another host's
    changes = Changes(tmp_path)
    changes.look()
    for number in range(100):
        (tmp_path / str(number)).write_text("a")
        assert list(changes.look()) == [str(number)]


def test_links_lead_to_other_storage_but_not_to_a_dataset_or_round_in_circles(tmp_path):
    names = ("root", "root/real", "scratch", "data")
    root, real, scratch, data = (tmp_path / name for name in names)
    for folder in (root, real, scratch, data):
        folder.mkdir()
        (folder / "file").touch()
    for number in range(inotify.MOST_LINKED_FILES):
        (data / str(number)).touch()
    for name, target in {"a": scratch, "b": data, "c": real, "d": tmp_path}.items():
        (root / name).symlink_to(target)
    (scratch / "back").symlink_to(root)
    changes = Changes(root)
    assert sorted(changes.look()) == ["a/file", "file", "real/file"]
    changes.close()


def test_the_runs_go_on_to_the_save_that_is_due_next():
    request = Request(("train",), stops=(51,))
    assert [request.route(saves).last for saves in ([], [50], [25, 50], [50, 60])] == [
        56,
        101,
        76,
        61,
    ]
    assert Request(("train",), stops=(51,), steps=56).route([50]).last == 56


def test_with_no_stop_the_saves_place_it():
    request = Request(("train",))
    assert request.route().last == FIRST_SAVE_LIMIT and request.route().awaits_a_save
    assert request.route([4])[:3] == ((6,), 11, 11)
    assert request.route([250])[:3] == ((251,), 501, 256)
    assert request.route([300], stop=251).stops == (251,)
    assert Request(("train",), thorough=True).route([250, 500], [600])[:2] == ((251, 501), 603)


def test_a_long_run_has_the_tensors_of_two_steps_in_a_row_now_and_then_and_at_its_end():
    schedule = Schedule.until(60, (6,))
    detailed = [n for n in range(18, 61) if schedule.is_detailed(n, schedule.route((), (), None))]
    assert detailed == [18, 32, 33, 48, 49, 59, 60]


def test_a_copy_leaves_the_mode_of_its_target_and_never_holds_itself(tmp_path):
    home, project, target = (tmp_path / name for name in ("home", "project", "target"))
    for folder in (home, project):
        folder.mkdir()
    target.mkdir(0o700)
    (home / "code").symlink_to(project)
    Copy(home, project / "results/linked", 0).folder(home, target)
    assert (target.stat().st_mode & 0o777, (target / "code").readlink()) == (0o700, project)


def test_a_copy_keeps_times_and_links_and_no_later_save_changes_it(tmp_path):
    home, scratch, data = (tmp_path / name for name in ("home", "scratch", "data"))
    for folder in (home / "step-4", scratch, data):
        folder.mkdir(parents=True)
        (folder / "file").write_text("old")
    time.sleep(0.05)
    began = time.time() - 0.02
    (scratch / "last").write_text("step 4")
    os.mkfifo(home / "pipe")
    links = {"latest": home / "step-4", "near": "step-4", "out": scratch, "data": data}
    for name, target in (links | {"last": scratch / "last", "up": tmp_path}).items():
        (home / name).symlink_to(target)
    Copy(home, tmp_path / "linked", began).folder(home, copy := tmp_path / "copy")
    for file in (scratch / "last", home / "step-4/file"):
        file.write_text("step 8")
    texts = [(copy / name).read_text() for name in ("near/file", "out/last", "last")]
    assert texts == ["old", "step 4", "step 4"]
    kept = [(copy / name).readlink() for name in ("latest", "data", "up")]
    assert kept == [home / "step-4", data, tmp_path]
    assert (copy / "out/file").resolve() == scratch / "file"  # the user's is not copied
    assert (copy / "step-4/file").stat().st_mtime < began


def test_a_note_of_progress_gets_no_long_wait(tmp_path, monkeypatch):
    pauses, watching = [], Saves(tmp_path, stops=[0])
    monkeypatch.setattr(saves.time, "sleep", pauses.append)
    for step in (1, 2, 3):
        (tmp_path / "progress.json").write_text(json.dumps(10**step))
        if step == 3:
            np.save(tmp_path / "weights.npy", [step])
        watching.look(step, threads=True)
    watching.close()
    assert pauses == [saves.THREAD_SECONDS, saves.QUIET_SECONDS, saves.THREAD_SECONDS]


@pytest.mark.parametrize(
    ("name", "value", "form"),
    [
        ("bad_evaluations", 0, Form.COUNTER),
        ("_updates", 5, Form.COUNTER),
        ("time_step", 5, Form.COUNTER),
        ("tokens", 3 * 10**9, Form.COUNTER),
        ("best", 0.5, Form.VALUE),
        ("resumed_from", None, Form.RECORD),
        ("train_time", 0.5, Form.RECORD),
        ("schedule._step_count", 5, Form.RECORD),
        ("saved_at", int(time.time()), Form.RECORD),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_only_logs_and_clocks_count_as_no_state(tmp_path, name, value, form):
    (tmp_path / "time.json").write_text(json.dumps({name: value}))
    assert read_files(tmp_path, ["time.json"], [])["time.json"][name].form is form


def test_the_order_of_a_set_of_names_is_no_difference(tmp_path):
    def entries(*names):
        (tmp_path / "config.json").write_text(json.dumps({"target_modules": names}))
        return read_files(tmp_path, ["config.json"], [])

    assert entries("q", "v") == entries("v", "q") != entries("q", "k")
