"""Changes a module as soon as it is imported, before any other can take a name from it."""

import sys
from importlib.machinery import PathFinder


def after_import(name):
    """Decorates a function that takes the module `name`."""
    return lambda change: sys.meta_path.insert(0, _Finder(name, change))


class _Finder:
    def __init__(self, name, change):
        self._name, self._change = name, change

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                self._change(module)

            spec.loader.exec_module = execute_and_change
        return spec
