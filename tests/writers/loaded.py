"""Notes what a library's own loader returns, for the tests to hold our readers against.

Each `by_*.py` script takes a folder. It has its library write checkpoints there, and puts
`NAME.loaded` beside each. The scripts import nothing of sameloss.
"""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

OUT = Path(sys.argv[1]).resolve()


def described(tensor):
    if isinstance(tensor, np.ndarray):
        dtype, raw = tensor.dtype.name, tensor.astype(tensor.dtype.name).tobytes()
    elif "paddle" in type(tensor).__module__:
        dtype, raw = str(tensor.dtype).removeprefix("paddle."), tensor.numpy().tobytes()
    else:
        dtype = str(tensor.dtype).removeprefix("torch.")
        flat = tensor.detach().resolve_conj().clone().reshape(-1).contiguous()
        raw = flat.view(sys.modules["torch"].uint8).numpy().tobytes()
    return [dtype, list(tensor.shape), hashlib.sha256(raw).hexdigest()]


def entries(state, name):
    if hasattr(state, "dtype") and not isinstance(state, np.generic):
        yield "tensors", name, described(state)
    elif isinstance(state, Mapping | list | tuple):
        is_plain = all(isinstance(each, int | float | str | None) for each in state)
        if is_plain and not isinstance(state, Mapping):
            yield "values", name, list(state)
            return
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from entries(value, f"{name}{'.' * (name[-1:] not in '/')}{key}")
    elif type(state) in (int, float, str, bool, type(None)):
        yield "values", name, state


def note(name, parts, **facts):
    """`parts` has what was loaded by its prefix, and `facts` what `inspect --json` must say."""
    found = {"tensors": {}, "values": {}, "facts": facts}
    for prefix, state in parts.items():
        for kind, key, value in entries(state, prefix):
            found[kind][key.removesuffix("/")] = value
    (OUT / f"{name.replace('/', ':')}.loaded").write_text(json.dumps(found))


def loaded_files(folder, load, *patterns):
    """Each file that matches, under the prefix that it has in a folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {f"{path.relative_to(folder).with_suffix('')}/": load(path) for path in paths}
