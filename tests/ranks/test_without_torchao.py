"""The cases of float8 and 8-bit state, in an installation that lacks torchao."""

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_without_torchao_a_case_skips_and_says_how_to_get_it(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torchao'] = None")
    words = ("-m", "sameloss", "run", "-k", "torch*low_precision*adamw_8bit")
    done = python(*words, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert "torchao is not in this installation: `pip install torchao` adds it" in done.stdout
    assert done.stdout.endswith("0 passed, 0 failed, 1 skipped\n")
