"""Lets forked ranks share the results of DTensor's shape inference.

When DTensor first meets an operation, it runs it on fake tensors, to learn the shapes, strides and
dtypes of the outputs. Those depend on no mesh, placement or value, but Torch caches them for each
mesh and process. So a thousand ranks would each work out the same few answers. Here, Torch works
out each one once in a run. Each rank still decides by itself how an operation is sharded.
"""

import pickle
from collections.abc import Callable
from functools import wraps
from types import NoneType
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from sameloss.suite.worker.shared_cache import SharedCache, takes_part

# The `repr` of these types tells any two values apart.
PYTHON_TYPES = (NoneType, bool, int, float, str)
PLAIN = {*PYTHON_TYPES, torch.dtype, torch.device, torch.memory_format, torch.layout}


class NotPlain(Exception):
    """An argument cannot be part of a key, such as a real tensor or a symbolic size."""


def share_with_forks() -> None:
    """From now on, this process and all its forks use each other's results."""
    shared = _through(SharedCache(), ShardingPropagator._propagate_tensor_meta_non_cached)
    # Dynamo skips Torch's own frames, and would try to compile ours.
    ShardingPropagator._propagate_tensor_meta_non_cached = torch.compiler.disable(shared)


def _through(cache: SharedCache, infer: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(infer)
    def shared(propagator: Any, schema: Any) -> Any:
        if not (key := takes_part() and _key(schema)):
            return infer(propagator, schema)
        if found := cache.get(key):
            return pickle.loads(found)
        outputs = infer(propagator, schema)
        cache.put(key, pickle.dumps(outputs))
        return outputs

    return shared


def _key(schema: Any) -> bytes | None:
    """Describe all that the inference reads. Return None if its result must not be shared."""
    # Each rank may define an operation of its own under one name, and a compiler has its own mode.
    if getattr(schema.op, "namespace", None) != "aten" or detect_fake_mode():
        return None
    try:
        arguments = _described([schema.args_schema, list(schema.kwargs_schema.items())])
    except NotPlain:
        return None
    return repr((schema.op.name(), arguments, torch.get_default_dtype())).encode()


def _described(value: Any) -> object:
    if type(value) in PLAIN:
        return value
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, DTensorSpec) and value.tensor_meta:
        device = value.mesh.device_type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return _described(value.tensor_meta), device, autocast
    raise NotPlain
