"""megatron-core: its tensor parallelism, its stages, and its optimizers' master copies."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sameloss.common.state.keys import Key
from sameloss.common.state.regions import Region
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.live.protocol import Part, Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from

PACKAGE = "megatron.core"
EMBEDDING = "embedding.word_embeddings.weight"
# The dimension that each layer splits. A layer that is not initialised leaves no mark of it.
SPLITS = {
    ("ColumnParallelLinear", "weight"): 0,
    ("VocabParallelEmbedding", "weight"): 0,
    ("RowParallelLinear", "weight"): 1,
}


def is_wrapper(kind: type) -> bool:
    return is_from(kind, PACKAGE, "MegatronOptimizer")


def place(placing: Placing) -> None:
    for _, layers in placing.models:
        for path, layer in layers.items():
            for name, tensor in layer._parameters.items():
                if id(tensor) not in placing.weights or not _is_marked(layer, tensor):
                    continue
                for part in (each for each in placing.parts[id(tensor)] if each.layer is layer):
                    parent = layers.get(path.rpartition(".")[0])
                    placing.parts[id(tensor)] = [_split(part, name, parent)]
        if any(is_from(type(layer), PACKAGE) for layer in layers.values()):
            _renumber(placing, layers)
    for wrapper in placing.wrappers:
        if is_wrapper(type(wrapper)):
            _place_copies(placing, vars(wrapper))


def _is_marked(layer: Any, tensor: Any) -> bool:
    """DeepSpeed's tensor parallelism and experts have the same marks."""
    marks = vars(tensor)
    is_split = marks.get("tensor_model_parallel") or marks.get("allreduce") is False
    return bool(is_split or is_from(type(layer), PACKAGE)) and not hasattr(tensor, "placements")


def _split(part: Part, name: str, parent: Any) -> Part:
    marks, layer = vars(part.owner), part.layer
    is_one_expert = is_from(type(parent), PACKAGE, "MLP")
    if marks.get("allreduce") is False and not is_one_expert:  # other ranks have other experts
        return replace(part, region=None)
    dims = (
        d for (kind, n), d in SPLITS.items() if n == name and is_from(type(layer), PACKAGE, kind)
    )
    dim = marks.get("partition_dim", -1) if marks.get("tensor_model_parallel") else next(dims, None)
    group = getattr(layer, "tp_group", None)
    if dim is None or (group is not None and group.size() == 1):
        return part
    # Mamba's layers fuse blocks of several sizes.
    is_irregular = any(is_from(type(each), f"{PACKAGE}.ssm") for each in (layer, parent))
    if group is None or not 0 <= dim < len(part.shape) or is_irregular:
        return replace(part, region=None)
    is_gated = is_one_expert and layer is parent.linear_fc1 and parent.config.gated_linear_unit
    blocks = 2 if is_gated else marks.get("partition_stride", 1)
    shape = tuple(n * group.size() if axis == dim else n for axis, n in enumerate(part.shape))
    region = Region.all_of(shape)
    if blocks > 1:
        region, dim = region.in_blocks(dim, blocks), dim + 1
    return replace(part, region=region.chunk(dim, group.rank(), group.size()), shape=shape)


def _renumber(placing: Placing, layers: Mapping[str, Any]) -> None:
    """Each rank counts its layers and experts from 0, and the last stage copies a tied weight."""
    numbers = dict(_numbers(layers))
    paths = {"": ""}
    names: dict[Key, str] = {}
    for path, layer in layers.items():
        if path:
            above, _, own = path.rpartition(".")
            number = numbers.get(id(layer), own) if own.isdecimal() else own
            paths[path] = f"{paths.get(above, above)}.{number}"
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            for part in (each for each in placing.parts.get(id(tensor), ()) if each.layer is layer):
                names.setdefault(part.key, plain_name(paths[path], name))
                if vars(tensor).get("shared_embedding"):
                    names[part.key] = names[part.key].replace("output_layer.weight", EMBEDDING)
    # With virtual stages, a rank has several chunks of one model.
    if any(vars(layer).get("vp_stage") is not None for layer in layers.values()):
        placing.join(names)
    else:
        placing.rename({key: key._replace(name=name) for key, name in names.items()})


def _numbers(layers: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    for layer in layers.values():
        if is_from(type(layer), PACKAGE, "TransformerBlock", "MambaStack"):
            yield from ((id(each), each.layer_number - 1) for each in layer.layers)
        elif is_from(type(layer), PACKAGE, "BaseMoELayer"):
            experts = getattr(layer.experts, "local_experts", ())
            yield from zip(map(id, experts), layer.local_expert_indices, strict=False)


def _place_copies(placing: Placing, held: Mapping[str, Any]) -> None:
    for parameter, master in _pairs(held, "float16_groups", "fp32_from_float16_groups"):
        if id(parameter) in placing.parts:
            placing.parts[id(master)] = [p.as_master() for p in placing.parts[id(parameter)]]
    # The distributed optimizer steps on a range of each parameter, or on a copy of that range.
    for originals, shards, is_copy in (
        ("model_float16_groups", "shard_fp32_from_float16_groups", True),
        ("model_float16_groups", "shard_float16_groups", False),
        ("model_fp32_groups", "shard_fp32_groups", False),
    ):
        for parameter, shard in _pairs(held, originals, shards):
            buffer, dtype, bucket = held["model_param_gbuf_map"][parameter]
            taken = held["gbuf_ranges"][buffer][dtype][bucket]["param_map"][parameter]["param"]
            for whole in placing.parts.get(id(parameter), ()):
                part = whole.run(taken.start, taken.size)
                placing.parts[id(shard)] = [part.as_master() if is_copy else part]


def _pairs(held: Mapping[str, Any], first: str, second: str) -> Iterator[tuple[Any, Any]]:
    for group, others in zip(held.get(first, ()), held.get(second, ()), strict=False):
        yield from (pair for pair in zip(group, others, strict=True) if pair[1] is not None)
