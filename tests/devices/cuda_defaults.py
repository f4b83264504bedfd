"""Makes a CPU build take the branches in Python that a CUDA build takes by default."""

from after_import import after_import


class BuiltForCuda:
    """Stands for `paddle` or its `core` in one module, and gives one other answer."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return (lambda: True) if name == "is_compiled_with_cuda" else getattr(self._real, name)


@after_import("torch.utils._foreach_utils")
def optimizers_default_to_foreach(module):
    others = module._get_foreach_kernels_supported_devices
    module._get_foreach_kernels_supported_devices = lambda: [*others(), "cpu"]


@after_import("torch")
def context_parallelism_takes_the_efficient_kernel(torch):
    """CUDA's only fused attention for fp32. The CPU's kernel does its arithmetic here.

    Its log-sum-exp has the shape that Torch's own rule gives, and must come back in that shape.
    """
    aten, functional = torch.ops.aten, torch.nn.functional
    efficient, plain = (
        aten._scaled_dot_product_efficient_attention,
        functional.scaled_dot_product_attention,
    )

    def padded_length(query):
        shape = torch.empty(query.shape, device="meta")
        return efficient(shape, shape, shape, None, True)[1].shape[-1]

    @torch.library.register_kernel(efficient.default, "cpu")
    def forward(query, key, value, _bias, _has_sums, dropout=0.0, is_causal=False, *, scale=None):
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout, is_causal, scale=scale
        )
        sums = functional.pad(sums, (0, padded_length(query) - query.shape[2]), value=torch.inf)
        return output, sums, torch.tensor(0), torch.tensor(0)

    @torch.library.register_kernel("aten::_scaled_dot_product_efficient_attention_backward", "cpu")
    def backward(gradient, query, key, value, _bias, output, sums, *options, scale=None):
        _seed, _offset, dropout, _wanted, *is_causal = options
        assert sums.shape[-1] == padded_length(query), "The kernel reads a padded log-sum-exp"
        tensors = gradient, query, key, value, output, sums[..., : query.shape[2]].contiguous()
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, dropout, any(is_causal), scale=scale
        )
        return *gradients, None

    def scaled_dot_product_attention(query, key, value, *arguments, **options):
        if type(query).__name__ == "DTensor" and query.dtype == torch.float32:
            return efficient(query, key, value, None, True, **options)[0]
        return plain(query, key, value, *arguments, **options)

    functional.scaled_dot_product_attention = scaled_dot_product_attention


@after_import("paddle.nn.functional.common")
def linear_calls_linear_v2(module):
    module.paddle = BuiltForCuda(module.paddle)


@after_import("paddle.distributed.fleet.utils.tensor_fusion_helper")
def fused_buffers_are_shared_through_cuda(module):
    """That raises for a buffer on the host, here as in a CUDA build."""
    module.core = BuiltForCuda(module.core)


@after_import("paddle.distributed.communication.reduce")
def collectives_claim_to_average(module):
    """Paddle asks its build, and not the group. gloo cannot, so the CPU bridge must decline."""
    module.is_avg_reduce_op_supported = lambda: True
