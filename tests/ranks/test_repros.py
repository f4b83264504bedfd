"""The scripts of `repros/`: each stands alone, and has its case and its row."""

import ast
import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from sameloss.suite.run import catalogue, expectations_file

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    f"{path.parts[-3]}.test_known.TestKnown.test_{path.stem}": path
    for path in sorted(ROOT.glob("*_cases/repros/[!_]*.py"))
}
CASES = {case.id: case for case in catalogue.all_cases() if ".test_known." in case.id}
LIBRARIES = {
    "torch_cases": {"torch", "torchao", "torchdata", "transformers"},
    "paddle_cases": {"paddle", "paddleformers", "safetensors"},
}


def test_each_script_has_a_case_and_a_row_and_the_reverse():
    assert SCRIPTS.keys() == CASES.keys()
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| \[script\]\(\.\./(\S+)\) \| `sameloss run -k (?:test_)?(\w+)` \|", page)
    assert sorted(rows) == sorted((str(p.relative_to(ROOT)), p.stem) for p in SCRIPTS.values())


@pytest.mark.parametrize("case", SCRIPTS, ids=lambda case: SCRIPTS[case].stem)
def test_a_script_is_short_and_stands_alone(case):
    path = SCRIPTS[case]
    source = path.read_text(encoding="utf-8")
    assert len(source.splitlines()) <= 45

    tree, imported = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." if node.level else node.module)
    allowed = {*sys.stdlib_module_names, "numpy", *LIBRARIES[path.parts[-3]]}
    assert {name.partition(".")[0] for name in imported} <= allowed

    docstring = ast.get_docstring(tree)
    assert re.search(r"^Seen on \w+ \d", docstring, re.MULTILINE)
    assert docstring.endswith(f" {path.name}")
    (phase,) = CASES[case].scenario.phases
    if devices := re.search(r"--devices (\S+)", docstring):
        assert len(devices[1].split(",")) == phase.layout.world
        assert re.search(rf"sameloss run -k (test_)?{path.stem}\n", docstring)
    else:
        ranks = re.search(r"--nproc.per.node (\d+)", docstring)
        assert (int(ranks[1]) if ranks else 1) == phase.layout.world


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "torch_cases.test_known.TestKnown.test_killed_dcp_save_mixes_nothing",
        "paddle_cases.test_known.TestKnown.test_background_save_runs_on_cpu",
    ],
)
def test_the_command_of_a_script_shows_the_known_failure(case, python, tmp_path):
    if not find_spec(case.partition("_")[0]):
        pytest.skip("the framework is not installed")
    copy = Path(shutil.copy(SCRIPTS[case], tmp_path))
    docstring = ast.get_docstring(ast.parse(copy.read_text(encoding="utf-8")))
    program, *arguments = shlex.split(docstring.splitlines()[-1])
    assert program == "python"
    (tmp_path / "sameloss.py").write_text("raise SystemExit('the script imported sameloss')")
    (temporary := tmp_path / "temporary").mkdir()
    done = python(*arguments, cwd=tmp_path, TMPDIR=str(temporary), CUDA_VISIBLE_DEVICES="")
    (entry,) = (each for each in expectations_file.load() if each.names(CASES[case]))
    assert done.returncode == 1
    assert re.search(entry.message, done.stderr), done.stderr
    assert not list(temporary.glob("tmp*"))


def test_a_script_keeps_its_assertions_under_optimization(python, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    (tmp_path / "mine/wrong.py").write_text("assert 1 == 2, 'it is wrong'")
    program = """
from sameloss import Layout
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.reproductions import run
run(RankContext(0, Layout(), "."), "mine", "wrong")
"""
    done = python("-O", "-c", program, cwd=tmp_path)
    assert done.stderr.endswith("AssertionError: it is wrong\n")
