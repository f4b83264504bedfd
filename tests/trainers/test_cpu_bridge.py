"""`check --cpu-bridge` runs a trainer that was written for GPUs, and says what that leaves open."""

import pytest
from trainers.catalogue import PADDLE, Check
from trainers.fleet import FLEET, command
from trainers.live import Checker


@pytest.fixture(scope="module")
def checker():
    pytest.importorskip("paddle")
    with Checker() as running:
        yield running


def result_of(checker, folder, words, options=("--cpu-bridge",)):
    warm = "" if "-m" in words else PADDLE
    return checker.run(Check("", [*options, "--", *words], "", warm=warm), folder)[0]


@pytest.mark.slow_except("one rank")
@pytest.mark.parametrize("layout", ["one rank", "pp"])
def test_it_runs_the_trainer_and_names_its_stand_ins(checker, tmp_path, layout):
    result = result_of(checker, tmp_path, command(FLEET, layout))
    assert (result.status, result.transport) == ("pass", "gloo with the CPU bridge")
    assert "--cpu-bridge" in result.repeat
    assert any("GPU's kernels" in each for each in result.unproven)
    assert any("streams" in each for each in result.unproven) == (layout == "pp")
    assert all(each in result.explanation for each in result.unproven)


@pytest.mark.slow_except("one rank")
@pytest.mark.parametrize("layout", ["one rank", "pp"])
def test_without_it_the_error_names_it(checker, tmp_path, layout):
    result = result_of(checker, tmp_path, command(FLEET, layout), ())
    assert result.status == "error" and result.message.endswith("pass --cpu-bridge.")
    assert not result.transport and not result.unproven


def test_another_error_does_not_name_it(checker, tmp_path):
    result = result_of(checker, tmp_path, ["python", FLEET, "{dir}"], ())
    assert "IndexError" in result.message and "--cpu-bridge" not in result.message


@pytest.mark.slow
def test_it_leaves_torch_alone(checker, tmp_path):
    pytest.importorskip("torch")
    words = ["python", "examples/trainers/torch_plain.py", "{dir}"]
    check = Check("", ["--cpu-bridge", "--", *words], "pass", [], ["changed nothing"], "torch")
    result, _ = checker.run(check, tmp_path)
    check.verify(result)
    assert not result.transport and not result.unproven
