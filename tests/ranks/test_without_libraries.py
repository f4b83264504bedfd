"""The cases that run on a library, in an installation that lacks it."""

import sys

import pytest
from helpers import ROOT


@pytest.mark.slow_except("paddleformers")
@pytest.mark.parametrize(
    ("library", "case", "remedy"),
    [
        ("torchao", "torch*low_precision*adamw_8bit", "`pip install torchao`"),
        ("transformers", "torch*test_llama_sharded", "`pip install transformers accelerate`"),
        ("paddleformers", "paddle*test_pipe_finds_its_layers", "`./run_all.sh --with-libraries`"),
    ],
    ids=["torchao", "transformers", "paddleformers"],
)
def test_a_case_skips_and_says_how_to_get_its_library(python, tmp_path, library, case, remedy):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{library!r}] = None")
    done = python(
        "-m", "sameloss", "run", "-k", case, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}"
    )
    assert f"{library} is not installed for {sys.executable}: {remedy}" in done.stdout
    assert done.stdout.endswith("0 passed, 0 failed, 1 skipped\n")
