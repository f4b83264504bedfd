"""What Paddle itself needs changed for a new plug-in, as a vendor would by a pull request."""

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


@after_import("paddle.distributed.fleet.utils.tensor_fusion_helper")
def allow_fused_buffers(module):
    module.alignment["testdevice"] = 256


@after_import(
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer"
)
def allow_clipping_bf16(module):
    """This list stands inside a method. On a device that it lacks, the method raises."""
    clip, changed = module.HybridParallelClipGrad, {}
    source = textwrap.dedent(inspect.getsource(clip._comm_and_clip))
    exec(source.replace("'npu'", "'npu', 'testdevice'"), vars(module), changed)
    clip._comm_and_clip = changed["_comm_and_clip"]


@after_import("paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication")
def send_before_receiving(module):
    """A plug-in is never told that a batch is one group, so in a ring all would wait to receive."""
    run = module.batch_send_recv_on_calc_stream
    module.batch_send_recv_on_calc_stream = lambda batch: run(
        sorted(batch, key=lambda each: each.op is module._recv_on_calc_stream)
    )
