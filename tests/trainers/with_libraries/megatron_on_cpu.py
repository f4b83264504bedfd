"""A tiny GPT of megatron-core, with its own DDP and optimizers, on a CPU over gloo.

The library names CUDA in many places. Here each of those gets the CPU instead.
"""

import contextlib
import functools
import importlib
import os

import torch

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # it compiles its activations


def on_cpu(create):
    @functools.wraps(create)
    def wrapper(*args, device=None, **kwargs):
        return create(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return wrapper


def cuda_type(tensor, *args, plain=torch.Tensor.type, **kwargs):
    """The optimizers take only types whose name has `cuda`."""
    found = plain(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


for name in ("empty", "ones", "tensor", "zeros"):
    setattr(torch, name, on_cpu(getattr(torch, name)))
torch.Tensor.cuda, torch.Tensor.type = (lambda self, *_, **__: self), cuda_type
torch.cuda.current_device, torch.cuda.synchronize = (lambda: "cpu"), (lambda *_: None)


def part(name):
    return importlib.import_module(f"megatron.core.{name}")


part("tensor_parallel.random").CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
state, checkpoints, parallel = map(part, ("parallel_state", "dist_checkpointing", "distributed"))
optimizers, specs = part("optimizer"), part("models.gpt.gpt_layer_specs")
vars(part("transformer.moe.moe_utils")).setdefault("te_general_gemm", None)  # or it is undefined
WORDS, LENGTH = 24, 6


class Training:
    """Each step takes two micro-batches of four texts, however many ranks share them."""

    def __init__(self, tp=1, pp=1, chunks=None, ep=1, half=False, sharded=False, **more):
        state.initialize_model_parallel(tp, pp, chunks, expert_model_parallel_size=ep)
        dtype = torch.bfloat16 if half else torch.float32
        config = part("transformer").TransformerConfig(
            num_layers=more.pop("num_layers", 4),
            hidden_size=16,
            ffn_hidden_size=10,
            num_attention_heads=4,
            num_query_groups=2,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=chunks,
            expert_model_parallel_size=ep,
            deallocate_pipeline_outputs=True,
            finalize_model_grads_func=parallel.finalize_model_grads,
            bf16=half,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            **more,
        )
        stages = range(chunks) if chunks else [None]
        self.chunks = [gpt(config, each) for each in stages]
        self.models = [wrapped(config, each, sharded) for each in self.chunks]
        settings = optimizers.OptimizerConfig(
            lr=1e-3, bf16=half, params_dtype=dtype, use_distributed_optimizer=sharded
        )
        self.optimizer = optimizers.get_megatron_optimizer(settings, self.models)

    def weights(self):
        return {str(n): chunk.sharded_state_dict() for n, chunk in enumerate(self.chunks)}

    def load_weights(self, loaded):
        for number, chunk in enumerate(self.chunks):
            chunk.load_state_dict(loaded[str(number)])

    def step(self, number):
        texts = torch.randint(
            WORDS, (2, 4, LENGTH + 1), generator=torch.Generator().manual_seed(number)
        )
        own = texts.chunk(state.get_data_parallel_world_size(), 1)[state.get_data_parallel_rank()]
        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        part("pipeline_parallel").get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(own) for _ in self.models],
            model=self.models,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=own.shape[1],
            forward_only=False,
        )
        self.optimizer.step()


def gpt(config, chunk):
    return part("models.gpt").GPTModel(
        config,
        specs.get_gpt_layer_local_spec(config.num_moe_experts),
        WORDS,
        LENGTH,
        pre_process=state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
        vp_stage=chunk,
    )


def wrapped(config, model, is_sharded):
    for parameter in model.parameters():
        part("tensor_parallel").set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if config.bf16:
        model = part("transformer.module").Float16Module(config, model)
    settings = parallel.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=is_sharded
    )
    return parallel.DistributedDataParallel(config, settings, model)


def forward(batches, model):
    texts = next(batches)
    positions = torch.arange(LENGTH).expand(len(texts), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    losses = model(texts[:, :-1], positions, future, labels=texts[:, 1:])
    return losses, lambda each: (each.float().mean().clone(), {})
