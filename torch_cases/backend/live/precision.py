"""The types in which a Torch model computes, where its weights do not show them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from sameloss.torch_cases.backend.live.adapters import fsdp1, fsdp2


def computes_in(layers: Mapping[str, Any]) -> set[str]:
    policies = [group.mp_policy for group in fsdp2.groups(layers.values())]
    policies += [layers[path].mixed_precision for path, _ in fsdp1.handles(layers)]
    dtypes = (dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype))
    found = {str(dtype).removeprefix("torch.") for dtype in dtypes if dtype is not None}
    if _has_tf32(layers.values()) and allows_tf32(layers.values()):
        found.add("float16")  # which has as many bits of fraction
    return found


def allows_tf32(layers: Iterable[Any]) -> bool:
    """Whether Torch's switches allow it for these layers. For convolutions that is the default."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in layers)
    if hasattr(cudnn, "conv"):  # from Torch 2.9, the old switches raise once a new one was set
        in_matmuls, in_convolutions = (x.fp32_precision == "tf32" for x in (matmul, cudnn.conv))
    else:
        in_matmuls, in_convolutions = matmul.allow_tf32, cudnn.allow_tf32
    return bool(in_matmuls or (convolves and in_convolutions and cudnn.enabled))


def _has_tf32(layers: Iterable[Any]) -> bool:
    """Whether some float32 weights are on a GPU that has the type."""
    weights = (p for layer in layers for p in layer._parameters.values() if p is not None)
    device = next((p.device for p in weights if p.is_cuda and p.dtype == torch.float32), None)
    return device is not None and torch.cuda.get_device_capability(device)[0] >= 8
