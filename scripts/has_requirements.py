"""Exits with 0 if this Python has all that setup.py requires."""

import ast
import sys
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

setup = ast.parse((Path(__file__).parents[1] / "setup.py").read_text())
(listed,) = (n.value for n in ast.walk(setup) if getattr(n, "arg", None) == "install_requires")
for need in map(Requirement, ast.literal_eval(listed)):
    if (not need.marker or need.marker.evaluate()) and version(need.name) not in need.specifier:
        sys.exit(1)
