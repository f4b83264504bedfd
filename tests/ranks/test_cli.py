"""The command line, and unittest as the other way in."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DISCOVER

from sameloss.suite.run import catalogue

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("tier", ["quick", "full"])
def test_unittest_discovers_just_what_list_prints(command, python, tier):
    listed = command("list", "--tier", tier.upper())[1].split()
    done = python("-c", DISCOVER, ".", SAMELOSS_TIER=tier)
    assert (done.returncode, sorted(done.stdout.split())) == (0, sorted(listed)), done.stderr
    assert len(set(listed)) == len(listed) > 20


def test_the_two_frameworks_have_the_same_files_and_the_same_shared_cases():
    torch, paddle = (
        {p.name for p in (ROOT / f"{name}_cases").glob("*.*")} for name in ("torch", "paddle")
    )
    assert torch == paddle - {"test_auto_parallel.py"}
    # Each backend names these itself.
    own = re.compile(
        "test_(schedules|sharded|manager|generate|known|auto_parallel|models)"
        "|TestImplementations|TestOwnLoader|TestTokens.test_(ddp|stage1)"
    )
    torch, paddle = (
        [
            case.id.partition(".")[2]
            for case in catalogue.select(framework=name)
            if case.id.startswith(name) and not own.search(case.id)
        ]
        for name in ("torch", "paddle")
    )
    assert torch == paddle
    assert sum(".TestReshard." in name for name in torch) == 20


def test_no_released_case_id_is_gone():
    released = (ROOT / "tests/released/case-ids.txt").read_text().split()
    assert not set(released) - {case.id for case in catalogue.all_cases()}


def test_each_repeat_command_selects_its_case_alone():
    for case in catalogue.all_cases()[::9]:
        assert catalogue.select([case.repeat.split("'")[1]]) == [case]


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_shards_are_disjoint_complete_and_balanced(count):
    cases = catalogue.select()
    parts = [catalogue.shard(cases, index, count) for index in range(1, count + 1)]
    assert sorted(case.id for part in parts for case in part) == sorted(case.id for case in cases)

    def ranks(part):
        return sum(p.layout.world for p in {p for case in part for p in case.scenario.phases})

    assert max(map(ranks, parts)) <= 1.15 * min(map(ranks, parts))
    assert sum(map(ranks, parts)) <= 1.1 * ranks(cases)  # few phases run in two shards


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("run --teir quick", "did you mean --tier?"),
        ("run -k test_resmue", "did you mean test_resume?"),
        ("run -k test_roundtrip --tier quick", "quick tier"),
        ("run --shard 0/2", "1 <= I <= N"),
        ("run --jobs 0", "1 or more"),
        ("run --timeout nan", "above 0"),
        ("run --seed -1", "seed"),
        ("run --torch-python /no/such/python", "is no program"),
        ("run --out /dev/null/results", "cannot write"),
        ("reshard torch:2x2x1 paddle:1_1_1", "write TP_PP_DP"),
        ("reshard 2_2_1 paddle:1_1_1", "as in torch:2_2_1"),
        ("reshard jax:1_1_1 paddle:1_1_1", "one of torch, paddle"),
        ("reshard torch:3_1_1 paddle:1_1_1 --heads 4", "does not divide 4 key heads"),
        ("reshard torch:1_4_1 paddle:1_1_1 --layers 2", "2 layers cannot fill 4 stages"),
        ("reshard torch:1_1_2_ep2 paddle:1_1_1 --family qwen2", "qwen2 has no experts"),
        ("reshard torch:1_1_2_ep4 paddle:1_1_1", "EP must divide DP"),
        ("reshard torch:1_1_1_sp paddle:1_1_1", "SP needs a TP of 2"),
        ("reshard torch:1_1_1_cp2 paddle:1_1_1 --length 6", "does not split into 4"),
        ("reshard torch:1_1_1 paddle:1_1_1 --save-at 5", "from 0 to 4"),
        ("reshard torch:1_1_1 paddle:1_1_1 --hidden 8192", "too large"),
        ("selftest -k nothing", "no fault matches"),
    ],
)
def test_bad_usage_is_refused_before_any_process_starts(command, monkeypatch, tmp_path, line, told):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", None)
    status, _, error = command(*line.split())
    assert (status, told in error) == (2, True), error


def test_a_bad_variable_is_named(command, monkeypatch):
    monkeypatch.setenv("SAMELOSS_SEED", "seven")
    assert command("list")[::2] == (2, "sameloss: SAMELOSS_SEED must be a number, not 'seven'\n")


@pytest.fixture
def bare_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare/bin/python"


def test_a_missing_framework_skips_unless_it_was_asked_for(
    command, monkeypatch, bare_python, tmp_path
):
    run = ("run", "-k", "torch_cases.test_pipeline", "--out", tmp_path / "out")
    for asking in (("--torch-python", bare_python), ("--framework", "torch")):
        monkeypatch.setattr(sys, "executable", str(bare_python))
        status, _, error = command(*run, *asking)
        assert (status, "torch is not installed" in error) == (2, True)
    status, output, _ = command(*run)
    assert (status, output.splitlines()[-1]) == (2, "0 passed, 0 failed, 2 skipped")
    assert "torch is not installed" in output
    status, output, _ = command("doctor")
    assert (status, "cases will skip: paddle is not installed" in output) == (2, True)


def test_a_framework_that_fails_to_import_is_an_error(command, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so: cannot open')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, output, _ = command("run", "-k", "torch_cases.test_pipeline", "--out", tmp_path / "out")
    assert (status, output.splitlines()[-1]) == (1, "0 passed, 2 failed, 0 skipped")
    assert "libcudart.so: cannot open" in output


@pytest.mark.slow
def test_the_selftest_records_its_device_and_work_as_a_run_does(command, tmp_path):
    (mine := tmp_path / "paddle.data_starts_over/notes").parent.mkdir()
    mine.touch()
    status, output, _ = command("selftest", "-k", "paddle.data_starts_over", "--out", tmp_path)
    assert list(tmp_path.glob("paddle.*/*")) == [mine]
    assert (status, output.splitlines()[-1]) == (0, "2 passed, 0 failed, 0 skipped")
    assert "Caught: 1 of 1" in output
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["environment"]["transport"] == "gloo with the CPU bridge"
    assert results["work_seconds"] > 0


def test_reshard_runs_one_hand_over_and_keeps_it(command, tmp_path):
    sizes = ("--layers", 3, "--steps", 3, "--save-at", 1)
    status, output, _ = command(
        "reshard", "Torch:1_3_1", "paddle:2_1_1", *sizes, "--keep", "--out", tmp_path
    )
    assert (status, output.splitlines()[-1]) == (0, "1 passed, 0 failed, 0 skipped")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["results"][0]["transport"] == "gloo, gloo with the CPU bridge"
    assert results["environment"]["device"] == "cpu"
    assert (tmp_path / "report.html").exists()
    assert list(tmp_path.glob("junit/*.xml"))
    assert "Step 1," in command("inspect", next(tmp_path.glob("*/2-*/checkpoints")))[1]


@pytest.mark.slow
def test_reshard_takes_the_further_axes_and_fits_a_family_to_them(command, tmp_path):
    line = ("reshard", "paddle:1_1_3_ep3", "torch:2_1_1_sp", "--steps", 2, "--out", tmp_path)
    status, output, _ = command(*line)
    assert (status, output.splitlines()[-1]) == (0, "1 passed, 0 failed, 0 skipped")
    assert "stage 1 V2" in output


OWN_TESTS = """
from sameloss import *

recipe = Recipe().with_model(layers=1)
first = Phase("1_1_1", recipe, [Train(1), Save(), Train(1)])
resumed = Phase("1_1_1", recipe, [Load(), Train(1)], after=first)
cut_short = Phase("1_1_1", recipe, [Load(weights_only=True), Train(1)], after=first)
half = Phase("1_1_1", Recipe(precision="bf16"), [Train(1), Save(), Load(), Train(1)])

class TestMine(ScenarioTest):
    framework = "paddle"
    scenarios = [
        Scenario("green", [Identical(resumed, first)]),
        Scenario("red", [Identical(cut_short, first)]),
        Scenario("skipped", [Identical(half, half)]),
    ]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner_name", "told"),
    [("unittest", "FAILED (failures=1, skipped=1)"), ("pytest", "1 failed, 1 passed, 1 skipped")],
)
def test_ones_own_scenarios_run_under_either_runner(python, tmp_path, runner_name, told):
    (tmp_path / "test_mine.py").write_text(OWN_TESTS)
    done = python("-m", runner_name, cwd=tmp_path, SAMELOSS_OUT="kept", SAMELOSS_DEVICE="cpu")
    assert done.returncode == 1
    assert told in done.stdout + done.stderr
    assert "leaves the uninterrupted run at step 2" in done.stdout + done.stderr
    assert list(tmp_path.glob("kept/test_mine.TestMine.test_red/*/rank-0.log"))
    assert len(json.loads((tmp_path / "kept/results.json").read_text())["results"]) == 3


def test_importing_the_api_loads_no_framework(python):
    code = "import sys; from sameloss import *; assert not {'torch', 'paddle'} & set(sys.modules)"
    assert python("-c", code).returncode == 0
