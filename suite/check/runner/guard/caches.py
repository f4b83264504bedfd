"""Where libraries keep what they can download or compile again."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sameloss.suite.check.runner.file_kinds import FileKind, kind_of_file

# Only named folders count, since some trainers keep their checkpoints in `~/.cache` too.
_IN_USER_CACHE = (
    "huggingface", "torch/hub", "torch/kernels", "torch_extensions", "paddle", "modelscope",
    "aistudio", "pip", "uv", "vllm", "flashinfer", "matplotlib", "fontconfig",
)  # fmt: skip
_IN_HOME = (".triton", ".nv", ".cupy", ".paddlenlp", ".paddleformers", ".paddleocr", ".paddlex")
# A variable, and the subfolders of its value that are caches.
_BY_VARIABLE = {
    "XDG_CACHE_HOME": _IN_USER_CACHE,
    "HF_HOME": ("hub", "datasets", "xet", "modules", "assets", "metrics", "evaluate"),
    "TORCH_HOME": ("hub", "kernels"),
    "PPNLP_HOME": ("models", "datasets"),
    "TRITON_HOME": (".triton",),
}
# These may name a folder that holds much else, such as all of a user's scratch storage.
_FOLDER_VARIABLES = (
    "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE",
    "TRANSFORMERS_CACHE", "MODELSCOPE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR", "PADDLE_EXTENSION_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR",
)  # fmt: skip
_NAME_OF_A_CACHE = re.compile(r"cache|inductor|triton|hub|extension", re.IGNORECASE)
# These show by their layout, wherever a `cache_dir=` has put them.
_LAYOUT = re.compile(
    r"/(models|datasets)--[^/]+/(blobs|snapshots|refs)/|/\.cache/huggingface/|/__pycache__/"
    r"|/(torchinductor_[^/]+|fxgraph|aotautograd)/|/cache-[0-9a-f]{16}[^/]*\.arrow$"
)


def is_cached(path: Path, environment: Mapping[str, str], working_folder: Path) -> bool:
    """Whether the file is in a cache of a process with that environment."""

    def holds_it(folder: Path) -> bool:
        real = Path(os.path.realpath(working_folder / folder))
        # A folder that holds the working folder is the user's, whichever variable names it.
        return path.is_relative_to(real) and not working_folder.is_relative_to(real)

    if _LAYOUT.search(str(path)) or any(map(holds_it, _folders(environment))):
        return True
    named = filter(holds_it, map(Path, filter(None, map(environment.get, _FOLDER_VARIABLES))))
    return any(
        _NAME_OF_A_CACHE.search(folder.name) or kind_of_file(path) is not FileKind.TENSORS
        for folder in named
    )


def _folders(environment: Mapping[str, str]) -> Iterator[Path]:
    home = Path(environment.get("HOME") or os.path.expanduser("~"))
    yield from (home / name for name in _IN_HOME)
    yield from (home / ".cache" / name for name in _IN_USER_CACHE)
    for variable, names in _BY_VARIABLE.items():
        if value := environment.get(variable):
            yield from (Path(value, name) for name in names)
