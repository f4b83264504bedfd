"""Makes a CPU build take the branches in Python that a CUDA build takes by default."""

from after_import import after_import


@after_import("torch.utils._foreach_utils")
def optimizers_default_to_foreach(module):
    others = module._get_foreach_kernels_supported_devices
    module._get_foreach_kernels_supported_devices = lambda: [*others(), "cpu"]


@after_import("paddle.distributed.communication.reduce")
def collectives_can_average(module):
    """Paddle asks its build about that, and not the group that it is about to use."""
    module.is_avg_reduce_op_supported = lambda: True
