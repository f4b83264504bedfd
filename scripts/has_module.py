"""Exits with 0 if this Python has the module that is named.

It looks without importing, so that a broken install is reported by the run and not replaced.
"""

import importlib.util
import sys

found = importlib.util.find_spec(sys.argv[1])
sys.exit(not (found and found.origin))
