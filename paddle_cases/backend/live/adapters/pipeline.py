"""`PipelineLayer`: gives each stage's tensors the names that they have in a single stage."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import PipelineLayerChunk

from sameloss.common.state.wrappers import plain_name
from sameloss.paddle_cases.backend.live import models
from sameloss.suite.live.protocol import Placing

SHARED = ("shared_layers", "local_shared_layers")  # the second is DualPipeV's


def place(placing: Placing, keeps_untied: bool = False) -> None:
    """Only gradients show whether a later stage uses its own copy of a shared layer's other
    tensors. Where there are none to go by, `keeps_untied` names those after their place."""
    for _, layers in placing.models:
        for path, pipeline in layers.items():
            if isinstance(pipeline, PipelineLayer):
                _rename(placing, pipeline, plain_name(path), keeps_untied)


def _rename(placing: Placing, pipeline: Any, path: str, keeps_untied: bool) -> None:
    names: dict[int, str | None] = {}
    for tensor, name in (*_of_shared_layers(pipeline, keeps_untied), *_of_own_layers(pipeline)):
        names.setdefault(id(tensor), name)  # a tied one keeps its first name
    for tensor, name in names.items():
        whole = f"{path}.{name}".lstrip(".")
        parts = placing.parts.get(tensor, []) if name else []
        placing.parts[tensor] = [replace(p, key=p.key._replace(name=whole)) for p in parts]


def _of_own_layers(pipeline: Any) -> Iterator[tuple[Any, str]]:
    """A chunk has the number of its first layer, and numbers its layers from 0 again."""
    for start, child in pipeline._sub_layers.items():
        if start.isdecimal():
            inside = child._sub_layers if isinstance(child, PipelineLayerChunk) else {"0": child}
            for offset, layer in inside.items():
                if offset.isdecimal():
                    number = int(start) + int(offset)
                    yield from _tensors(layer, _prefix(pipeline, number, str(number)))


def _of_shared_layers(pipeline: Any, keeps_untied: bool) -> Iterator[tuple[Any, str | None]]:
    """Each stage builds a shared layer from its own description. Fleet ties only some weights."""
    for group in filter(None, map(pipeline._sub_layers.get, SHARED)):
        for label, layer in group.items():
            uses = [
                (number, each)
                for number, each in enumerate(pipeline._layers_desc)
                if getattr(each, "layer_name", None) == label
            ]
            (first, described), usual = uses[0], f"{SHARED[0]}.{label}"
            prefix = _prefix(pipeline, first, usual)
            is_one_class = len({each.layer_func for _, each in uses}) == 1
            if not is_one_class and isinstance(described, SharedLayerDesc):
                # Only the attribute that ties a weight has the same name in every class.
                for attribute in described.shared_weight_attr:
                    if (weight := getattr(layer, attribute, None)) is not None:
                        yield weight, f"{prefix}.{_tied_name(described, attribute)}"
            stages = [pipeline.get_stage_from_index(number) for number, _ in uses]
            if isinstance(described, SharedLayerDesc) and stages[0] != pipeline._stage_id:
                own, tied = uses[stages.index(pipeline._stage_id)][0], described.shared_weight_attr
                if not is_one_class:
                    prefix = _prefix(pipeline, own, usual)
                elif keeps_untied:
                    kept = {id(getattr(layer, attribute, None)) for attribute in tied}
                    yield from ((t, n) for t, n in _tensors(layer, str(own)) if id(t) not in kept)
                else:
                    yield from ((each, None) for each in _idle(layer, tied))
            yield from _tensors(layer, prefix)


def _idle(layer: Any, tied: list[str]) -> Iterator[Any]:
    """Yield what a later stage has built and does not train, such as a table of positions."""
    kept = {id(getattr(layer, attribute, None)) for attribute in tied}
    for each in layer.parameters():
        if id(each) not in kept:
            gradient = each.grad if getattr(each, "main_grad", None) is None else each.main_grad
            # Sharding fills in zeros for a gradient that no pass has made.
            if gradient is None or not gradient._is_initialized() or not (gradient != 0).any():
                yield each


def _tensors(top: Any, prefix: str) -> Iterator[tuple[Any, str]]:
    for path, layer in top.named_sublayers(prefix, include_self=True):
        for name, _, tensor in models.own_tensors(layer):
            yield tensor, plain_name(path, name)


def _prefix(pipeline: Any, number: int, usual: str) -> str:
    """A Pipe class of paddleformers notes the name that each layer has in the plain model."""
    noted = vars(pipeline).get("_sequential_layers")
    return str(noted[number]["name_prefix"]) if noted else usual


def _tied_name(described: Any, attribute: str) -> str:
    is_paddleformers = described.layer_func.__module__.startswith("paddleformers.")
    is_table = is_paddleformers and attribute == "embedding_weight"
    return "embed_tokens.weight" if is_table else attribute
