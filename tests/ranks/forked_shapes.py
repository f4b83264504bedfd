"""Runs DTensor's operations in one fork after another, and prints how many shapes each inferred."""

import json
import os

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from sameloss.suite.launch import processes
from sameloss.suite.worker import shared_cache
from sameloss.torch_cases.backend.training.trainer import rehearse

inferred, infer = [], ShardingPropagator._propagate_tensor_meta_non_cached
WHOLE = torch.ones(4, 6)
# Each differs from an earlier one in one thing that changes the output.
OPERATIONS = (
    (WHOLE, lambda x: x.abs()),
    (WHOLE[:2], lambda x: x.abs()),
    (WHOLE.long(), lambda x: x.abs()),
    (WHOLE.T.contiguous().T, lambda x: x.abs()),
    (WHOLE, lambda x: x.isnan()),
    (WHOLE, lambda x: x.unsqueeze(1)),
    (WHOLE, lambda x: x.unsqueeze(2)),
    (WHOLE, lambda x: x.to(torch.int8)),
    (WHOLE, lambda x: x.to(torch.float64)),
    (WHOLE, lambda x: x.split(3, 1)[1]),
    (WHOLE.long(), lambda x: x * 1),
    (WHOLE.long(), lambda x: x.clone() * 1.0),
)


def counted(propagator, schema):
    inferred.append(schema)
    return infer(propagator, schema)


def in_a_fork(name, ranks, placement, first=lambda: None):
    def work():
        first()
        inferred.clear()
        outputs = []
        for number, (whole, operation) in enumerate(OPERATIONS):
            # With a mesh for each, Torch's own cache answers nothing.
            names = (f"{name} {number}",)
            mesh = DeviceMesh("cpu", ranks, mesh_dim_names=names, _init_backend=False, _rank=0)
            part = whole.chunk(len(ranks))[0] if placement.is_shard() else whole
            sizes = {"shape": whole.shape, "stride": whole.stride()}
            output = operation(DTensor.from_local(part, mesh, [placement], **sizes))
            outputs.append(repr(output._spec.tensor_meta))
        print(json.dumps({"inferred": len(inferred), "outputs": outputs}))

    assert os.waitpid(processes.fork(work), 0)[1] == 0


ShardingPropagator._propagate_tensor_meta_non_cached = counted
rehearse()
in_a_fork("first", [0, 1], Shard(0))
in_a_fork("second", [0, 1, 2], Replicate())
in_a_fork("kept out", [0, 1], Shard(0), shared_cache.keep_out)
