"""The stages of Torch's pipelines. Together they are one model, whatever variables hold them."""

from collections.abc import Iterator, Mapping
from typing import Any

from sameloss.common.state.keys import Key
from sameloss.common.state.wrappers import plain_name
from sameloss.suite.live.protocol import Placing
from sameloss.torch_cases.backend.live.adapters.classes import is_from

PACKAGE = "torch.distributed.pipelining"


def is_wrapper(kind: type) -> bool:
    return is_from(kind, PACKAGE, "_PipelineStageBase")


def place(placing: Placing) -> None:
    stages = [each for each in placing.wrappers if is_wrapper(type(each))]
    if not stages:
        return
    names = dict(each for stage in stages for each in _names(dict(stage.submod.named_modules())))
    local, modules = set(names), {id(stage.submod) for stage in stages}
    elsewhere: list[Key] = []
    for _, layers in reversed(placing.models):
        own = dict(_names(layers))
        if id(layers[""]) in modules or local.isdisjoint(own):
            continue
        # The stages were cut from this model.
        if not is_from(type(layers[""]), PACKAGE):
            names |= {tensor: own[tensor] for tensor in own.keys() & local}
        if len(stages) < stages[0].num_stages:
            elsewhere += _left_over(placing, layers, local)
    placing.drop(elsewhere)
    placing.join(
        {
            part.key: name
            for tensor, name in names.items()
            for part in placing.parts.get(tensor, ())
            if part.key.name.rpartition(".")[2] == name.rpartition(".")[2]  # not FSDP1's flat one
        }
    )


def _names(layers: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    """In reverse, so that a dictionary keeps the first name of a tied tensor."""
    for path, layer in reversed(list(layers.items())):
        for name, tensor in reversed([*layer._parameters.items(), *layer._buffers.items()]):
            if tensor is not None:
                yield id(tensor), plain_name(path, name)


def _left_over(placing: Placing, layers: Mapping[str, Any], local: set[int]) -> Iterator[Key]:
    """Yield the tensors of other ranks' layers. This rank's copies keep their starting values."""
    stepped = {id(parameter) for state in placing.states for parameter, _, _ in state.slots}
    for layer in layers.values():
        own = [each for each in layer._parameters.values() if each is not None]
        is_used = any(id(p) in local or id(p) in stepped or p.grad is not None for p in own)
        if not is_used and any(each.requires_grad for each in own):
            for tensor in (*own, *layer._buffers.values()):
                yield from (part.key for part in placing.parts.get(id(tensor), ()))
