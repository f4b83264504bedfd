"""Fixtures for the tests that start a framework."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def stand_in(monkeypatch):
    def use(name, **variables):
        command = [sys.executable, Path(__file__).parents[1] / "devices" / "build.py", name]
        lines = subprocess.check_output(command, text=True, timeout=900).splitlines()
        for variable, value in [*(line.split("=", 1) for line in lines), *variables.items()]:
            monkeypatch.setenv(variable, value)

    return use
