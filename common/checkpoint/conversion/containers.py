"""Tells the key under which a trainer saved a tensor from the tensor's own name."""

import re

from sameloss.common.checkpoint.formats.contents import Contents

# Where a pickled module keeps its tensors and its children.
MODULES_OWN = re.compile(r"(?<![^./])(_modules|_parameters|_buffers)\.")
EXTRA_STATE = "_extra_state"
_SEPARATOR = re.compile(r"[./]")


def beginnings(name: str) -> list[str]:
    """Each start of the name that ends with a dot or a slash, from "" on."""
    return ["", *(name[: each.end()] for each in _SEPARATOR.finditer(name))]


def container_of(name: str, contents: Contents) -> str:
    """How the names start in the file or dictionary that holds this one."""
    if inside := MODULES_OWN.search(name):
        return name[: inside.start()]
    before = name.partition(EXTRA_STATE)[0]  # which belongs to its layer, even if it is nested
    return next((each for each in beginnings(before)[::-1] if each in contents.containers), "")


def shown(container: str) -> str:
    return f"`{container[:-1]}`" if container else "the top level"


def as_prefix(key: str, contents: Contents) -> str:
    """Turn a key that a mapping names into the start of the names below it."""
    key = key.rstrip("./")
    choices = (f"{key}/", f"{key}.", f"{key.rpartition('.')[0]}/")
    return key and next((each for each in choices if each in contents.containers), f"{key}.")


def has_key(contents: Contents, key: str) -> bool:
    prefix = as_prefix(key, contents)
    return any(name.startswith(prefix) for name in (*contents.tensors, *contents.values))
