"""`python -m MODULE ...`, except that no file of the working folder can stand in for a module.

Python 3.10 has no -P for that. `sameloss` is this checkout's, whichever is installed.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

name = sys.argv.pop(1)
if name == "sameloss":
    # By its file, since the checkout may be that working folder.
    home = Path(__file__).resolve().parents[1] / name
    spec = importlib.util.spec_from_file_location(name, home / "__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
elif not importlib.util.find_spec(name):
    sys.exit(f"{sys.executable} has no module {name}")
runpy.run_module(name, run_name="__main__", alter_sys=True)
