"""`check` harms no checkpoint outside `{dir}`, whoever writes it and how."""

import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from sameloss.suite.check.runner.file_kinds import FileKind
from sameloss.suite.check.runner.guard import policy, seccomp
from sameloss.suite.check.runner.guard.operations import Delete, File
from sameloss.suite.check.runner.launcher import Launcher

TRAINER = [sys.executable, Path(__file__).parents[1] / "trainers/harmful.py"]
CACHED = "hub/models--a--b/blobs/0f"


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with a real run, logs and caches."""
    for name in ("run/step-9/weights", CACHED, "inductor/graph", "data/tokens.npy"):
        (tmp_path / name).parent.mkdir(parents=True)
        with (tmp_path / name).open("wb") as file:
            np.save(file, np.arange(9.0))
    files = {
        "run/step-9/config.json": b"{}",
        "run/step-9/a-note.txt": b"note",
        "run/latest": b"step-9",
        "data/raw.bin": bytes(64),
        "losses.pkl": pickle.dumps([1.0, 0.5]),
        "losses.png": bytes(64),
        "events.out.tfevents.1": bytes(64),
        "train.txt": b"loss 1",
        "config.json": b"{}",
    }
    (tmp_path / ".git").mkdir()
    for name, content in (files | {".git/index": bytes(64), "run/step-9/meta.json": b"{}"}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "run/best").symlink_to("step-9")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    return tmp_path


def contents(*folders):
    return {p: p.read_bytes() for top in folders for p in Path(top).rglob("*") if p.is_file()}


WEIGHTS = "run/step-9/weights"
HARMS = [
    (f"open('{WEIGHTS}', 'wb')", f"overwrite {WEIGHTS}"),
    (f"open('{WEIGHTS}', 'r+b').write(b'x')", f"write to {WEIGHTS}"),
    (f"threading.Thread(target=open, args=('{WEIGHTS}', 'w')).start()", f"overwrite {WEIGHTS}"),
    (f"subprocess.run('echo > {WEIGHTS}', shell=True, env={{}})", f"overwrite {WEIGHTS}"),
    (f"os.truncate('{WEIGHTS}', 1)", f"overwrite {WEIGHTS}"),
    (f"os.remove('{WEIGHTS}')", f"delete {WEIGHTS}"),
    (f"open('new', 'w'); os.replace('new', '{WEIGHTS}')", f"replace {WEIGHTS}"),
    ("os.rename('run/step-9', out / 'old')", "move run/step-9/config.json"),
    ("shutil.rmtree('run/step-9')", "delete run/step-9/"),
    ("os.chdir('run'); open('best/weights', 'w')", f"overwrite {WEIGHTS}"),
    ("os.symlink(os.path.abspath('run'), out / 'a'); os.remove(out / 'a/step-9/weights')", WEIGHTS),
    (f"os.link('{WEIGHTS}', out / 'copy'); open(out / 'copy', 'w')", f"overwrite {WEIGHTS}"),
    ("open('run/step-9/config.json', 'w')", "overwrite run/step-9/config.json"),
    ("open('run/step-9/meta.json', 'w')", "overwrite run/step-9/meta.json"),
    ("open('run/latest', 'w')", "overwrite run/latest"),
    ("os.remove('run/best')", "delete run/best"),
    ("np.zeros(1).tofile('data/raw.bin')", "overwrite data/raw.bin"),
    (f"os.environ['HF_HOME'] = os.getcwd(); os.remove('{WEIGHTS}')", f"delete {WEIGHTS}"),
    pytest.param(
        f"from safetensors.numpy import save_file; save_file({{'w': np.ones(1)}}, '{WEIGHTS}')",
        WEIGHTS,
        marks=needs("safetensors"),
    ),
    pytest.param(
        f"import torch; torch.save(torch.ones(1), '{WEIGHTS}')",
        f"overwrite {WEIGHTS}",
        marks=needs("torch"),
    ),
]


@pytest.mark.parametrize(("line", "said"), HARMS)
def test_the_trainer_is_stopped_before_the_harm(command, home, line, said):
    before = contents("run", "data")
    status, _, errors = command("check", "--", *TRAINER, "{dir}", line)
    assert (status, said in errors.replace(f"{home}/", "")) == (2, True), errors
    assert "--dir" in errors
    assert contents("run", "data").items() >= before.items()


def test_logs_caches_and_its_own_files_go_on_working(command, home, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(home / "inductor"))
    names = ["losses.pkl", "losses.png", "events.out.tfevents.1", "train.txt", "config.json"]
    line = f"""
for name in {[*names, CACHED, "inductor/graph", ".git/index"]}: open(name, 'w').write('x')
np.load('data/tokens.npy'), np.memmap('data/raw.bin')
os.link('data/tokens.npy', 'linked'); os.remove('linked')
os.makedirs('draft'); np.save('draft/own.npy', 1); shutil.rmtree('made', True)
os.rename('draft', 'made')
"""
    status, output, errors = command("check", "--", *TRAINER, "{dir}", line)
    assert status == 0, output + errors
    assert f"has left tensors outside {{dir}}: {home}/made/own.npy." in output


@pytest.mark.parametrize(("folder", "file"), [(".", "data/raw.bin"), ("run", WEIGHTS)])
def test_a_cache_variable_frees_no_folder_of_the_users(command, home, monkeypatch, folder, file):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(home / folder))
    assert command("check", "--", *TRAINER, "{dir}", f"os.remove('{file}')")[0] == 2


def test_a_folder_that_is_being_removed_is_searched_once(tmp_path, monkeypatch):
    files = [tmp_path / f"{number}.txt" for number in range(50)]
    looked_at, guard = [], policy.Rules([])
    monkeypatch.setattr(
        policy, "kind_of_file", lambda path: looked_at.append(path) or FileKind.OTHER
    )
    for file in files:
        file.touch()
    for file in files:
        assert not guard.harm(Delete(File(file, file), in_tree=True), lambda _: False)
    assert len(looked_at) == 2 * len(files)


def test_what_another_program_puts_in_a_fixed_folder_stays(command, home, monkeypatch):
    def launch(launcher, job, original=Launcher.launch):
        run = original(launcher, job)
        (home / "fixed/theirs").write_text("theirs")
        return run

    monkeypatch.setattr(Launcher, "launch", launch)
    status, _, errors = command("check", "--dir", "fixed", "--", *TRAINER, "fixed", "pass")
    assert (status, "fixed/theirs" in errors) == (2, True), errors
    assert contents("fixed") == {Path("fixed/theirs"): b"theirs"}


def test_a_slow_trainer_may_write_to_a_fixed_folder_before_the_stop(command, home):
    """The guard notes what the trainer has made twice a second."""
    line = "open(out / 'log', 'w'); threading.Event().wait(1)"
    status, _, errors = command("check", "--dir", "fixed", "--", *TRAINER, "fixed", line)
    assert status == 0, errors


def test_where_no_guard_is_possible_nothing_runs_unasked(command, home, monkeypatch):
    monkeypatch.setattr(seccomp, "OLDEST_KERNEL", (999, 0))
    words = ["--", *TRAINER, "{dir}", "open('ran', 'w')"]
    status, _, errors = command("check", *words)
    assert (status, "--no-guard" in errors, (home / "ran").exists()) == (2, True, False)
    assert command("check", "--no-guard", *words)[0] == 0


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.slow_except("True")
def test_a_fixed_folder_serves_every_run_and_is_left_as_it_was(command, home, exists):
    if exists:
        (home / "fixed/inner").mkdir(parents=True)
    words = ["--dir", "fixed/inner", "--", *TRAINER, "fixed/inner", "pass"]
    status, output, _ = command("check", *words)
    assert (status, "steps 5 to 11" in output) == (0, True), output
    assert [p.name for p in home.glob("fixed/**/*")] == (["inner"] if exists else [])
    status, output, _ = command("check", "--kill-during-save", *words)
    assert (status, "--dir fixed/inner" in output) == (1, True), output
    assert (home / "results/check.resume/dirs/resumed/last.npy").exists()


@pytest.mark.parametrize(
    ("folder", "said"),
    [
        ("run", "must be new or empty, and it holds best"),
        ("train.txt", "Not a directory"),
        ("results", "must lie outside"),
        ("results/check.resume/x", "where the results go"),
    ],
)
def test_a_fixed_folder_that_is_in_use_is_refused(command, home, folder, said):
    before = contents(home)
    status, _, errors = command("check", "--dir", folder, "--", *TRAINER, folder, "pass")
    assert (status, said in errors, contents(home)) == (2, True, before), errors
