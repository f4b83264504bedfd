"""Trains paddleformers' Llama in two stages of two TP ranks. See docs/sharded-handover.md."""

import os
from pathlib import Path

import llama
import paddle
import shared
from paddle.distributed import fleet

from sameloss.paddle_cases.backend import BACKEND

TP, STAGES, MICRO_BATCHES = 2, 2, 4


def build(seed):
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLMPipe  # after the bridge

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": TP, "pp_degree": STAGES}
    strategy.pipeline_configs = {
        "accumulate_steps": MICRO_BATCHES,
        "micro_batch_size": llama.BATCH // MICRO_BATCHES,
    }
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    config = LlamaConfig(
        **llama.CONFIG,
        tensor_model_parallel_size=TP,
        tensor_parallel_rank=fleet.get_hybrid_communicate_group().get_model_parallel_rank(),
        pipeline_model_parallel_size=STAGES,
    )
    paddle.seed(seed)
    model = LlamaForCausalLMPipe(config)
    optimizer = paddle.optimizer.AdamW(
        llama.RATE, parameters=model.parameters(), weight_decay=llama.DECAY
    )
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def update(model, optimizer, step):
    inputs, labels = map(paddle.to_tensor, llama.tokens(step))
    # Without this mask, a Pipe class attends to later tokens.
    mask = paddle.full([llama.BATCH, 1, llama.LENGTH, 1], llama.LENGTH, "int32")
    return model.train_batch([(inputs, mask), labels], optimizer).item()


if __name__ == "__main__":
    # With no GPU, fleet needs the CPU bridge, whose ranks meet in a new folder. On a GPU, this
    # line does nothing.
    BACKEND.bridge(Path(os.environ["PADDLE_LOG_DIR"], f"bridge-{os.getppid()}"))
    shared.main(build, update, prints=paddle.distributed.get_rank() == 0)
