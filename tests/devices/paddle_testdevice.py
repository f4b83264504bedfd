"""What Paddle itself needs changed for a new plug-in, as a vendor would by a pull request.

The device also averages in its collectives, so that fleet takes the path that it takes with NCCL.
"""

import ctypes
import inspect
import os
import textwrap

from after_import import after_import


def sent_to_host():
    """The bytes that the device has sent to the host so far, and in how many copies."""
    plug_in = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "paddle_testdevice.so"))
    plug_in.BytesToHost.restype = plug_in.CopiesToHost.restype = ctypes.c_size_t
    return plug_in.BytesToHost(), plug_in.CopiesToHost()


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


@after_import("paddle.distributed.communication.reduce")
def claim_to_average(module):
    module.is_avg_reduce_op_supported = lambda: True
    module.paddle.base.core.nccl_version = lambda: 21000  # the first that averages


def averaged(result, ranks, task):
    """Paddle passes no AVG on to a plug-in. So the device sums, and this divides the result."""
    task.wait()
    result.detach().scale_(1 / ranks)
    return task


@after_import("paddle.distributed.communication.stream.reduce")
def average_in_reduce(module):
    run, ops = module._reduce_in_dygraph, module.ReduceOp

    def reduce(tensor, root, op, group, *options):
        task = run(tensor, root, ops.SUM if op == ops.AVG else op, group, *options)
        is_averaged = op == ops.AVG and group.rank == root  # the others keep what they sent
        return averaged(tensor, group.nranks, task) if is_averaged else task

    module._reduce_in_dygraph = reduce


@after_import("paddle.distributed.communication.stream.reduce_scatter")
def average_in_reduce_scatter(module):
    run, ops = module._reduce_scatter_tensor_in_dygraph, module.ReduceOp

    def reduce_scatter(part, whole, op, group, *options):
        task = run(part, whole, ops.SUM if op == ops.AVG else op, group, *options)
        return averaged(part, group.nranks, task) if op == ops.AVG else task

    module._reduce_scatter_tensor_in_dygraph = reduce_scatter


@after_import("paddle.distributed.communication.stream.all_reduce")
def average_in_all_reduce(module):
    run, ops = module._all_reduce_in_dygraph, module.ReduceOp

    def all_reduce(tensor, op, group, *options):
        task = run(tensor, ops.SUM if op == ops.AVG else op, group, *options)
        return averaged(tensor, group.nranks, task) if op == ops.AVG else task

    module._all_reduce_in_dygraph = all_reduce
