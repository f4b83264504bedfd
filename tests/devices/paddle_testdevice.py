"""Enters the test device on Paddle's lists of plug-in names, as a vendor does by a pull request."""

import inspect
import textwrap

from after_import import after_import


@after_import("paddle.amp.auto_cast")
def allow_bf16(module):
    module._is_custom_device_bfloat16_supported = lambda: True


@after_import("paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils")
def allow_sharding_stage_2(module):
    def to_device(tensor, index, blocking=True):
        return tensor._copy_to(module.paddle.CustomPlace("testdevice", index), blocking)

    module.cvt_to_device = to_device


@after_import(
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer"
)
def allow_clipping_bf16(module):
    """This list stands inside a method. On a device that it lacks, the method raises."""
    clip, changed = module.HybridParallelClipGrad, {}
    source = textwrap.dedent(inspect.getsource(clip._comm_and_clip))
    exec(source.replace("'npu'", "'npu', 'testdevice'"), vars(module), changed)
    clip._comm_and_clip = changed["_comm_and_clip"]
