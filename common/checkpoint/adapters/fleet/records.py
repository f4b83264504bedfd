"""What paddleformers and PaddleNLP write beside the ranks' files about the layout and the model."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats.contents import Contents, Value

ARGUMENTS, META, CONFIG = "training_args.bin", "model_meta.json", "config.json"
# The older names are PaddleNLP's.
DEGREES = {
    "tp": ("tensor_model_parallel_size", "tensor_parallel_degree", "parallel_config.mp_degree"),
    "pp": ("pipeline_model_parallel_size", "pipeline_parallel_degree", "parallel_config.pp_degree"),
    "shard": (
        "sharding_parallel_size",
        "sharding_parallel_degree",
        "parallel_config.sharding_degree",
    ),
}
_PARAMETER = re.compile(r"sharding_metas\.tp(\d{2,6})_pp(\d{2,6})\.structure_name_mapping\.(.+)")


class Described(NamedTuple):
    """One rank's piece of a parameter, as `model_meta.json` has it."""

    own: str
    shape: Shape | None
    is_distributed: bool | None


@dataclass
class Records:
    degrees: dict[str, tuple[int, str]] = field(default_factory=dict)  # each with its file's name
    config: dict[str, Value] = field(default_factory=dict)
    parameters: dict[tuple[int, int], dict[str, Described]] = field(default_factory=dict)  # pp, tp
    has_experts: bool = False

    @classmethod
    def of(cls, folder: Path, parts: dict[Path, Contents]) -> "Records":
        read = {n: parts.get(folder / n, Contents()).values for n in (CONFIG, ARGUMENTS, META)}
        found = cls(config=read[CONFIG], parameters=_parameters(read[META]))
        for name, values in read.items():
            for axis, keys in DEGREES.items():
                for degree in map(values.get, keys):
                    # 1 is also what these have where nobody has set them.
                    if isinstance(degree, int) and degree > 1:
                        found.degrees[axis] = degree, name
        found.has_experts = read[ARGUMENTS].get("use_expert_parallel") is True
        return found

    def size(self, key: str) -> int:
        """One of the configuration's sizes, or 0."""
        value = self.config.get(key)
        return value if isinstance(value, int) and value > 0 else 0


def _parameters(meta: dict[str, Value]) -> dict[tuple[int, int], dict[str, Described]]:
    found: dict[tuple[int, int], dict[str, Described]] = defaultdict(dict)
    for key, own in meta.items():
        if match := _PARAMETER.fullmatch(key):
            row = key.replace("structure_name_mapping", "param_meta", 1)
            sizes, flag = meta.get(f"{row}.0"), meta.get(f"{row}.2")
            shape = tuple(map(_length, sizes)) if isinstance(sizes, list) else None
            described = Described(str(own), shape, flag if isinstance(flag, bool) else None)
            found[int(match[2]), int(match[1])][match[3]] = described
    return dict(found)


def _length(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{META} has a wrong shape")
    return value
