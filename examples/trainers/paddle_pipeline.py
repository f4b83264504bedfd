"""A two-stage fleet pipeline that resumes exactly. On CPUs:

PADDLE_DISTRI_BACKEND=gloo sameloss check -- python -m paddle.distributed.launch \
    --nproc_per_node 2 --log_dir {dir}/log examples/trainers/paddle_pipeline.py {dir}
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

STEPS, SAVE_EVERY, BATCH = 100, 4, 8
folder = Path(sys.argv[1])
latest = folder / "latest"

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2, "dp_degree": 1, "mp_degree": 1}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": BATCH // 2}
if not paddle.is_compiled_with_cuda():  # fleet takes a GPU and its batched sends for granted
    dist.ParallelEnv._device_id = 0
    strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
fleet.init(is_collective=True, strategy=strategy)
rank = dist.get_rank()

paddle.seed(rank)
first = [LayerDesc(nn.Linear, 16, 32), LayerDesc(nn.Tanh), LayerDesc(nn.Dropout, 0.1)]
second = [LayerDesc(nn.Linear, 32, 32), LayerDesc(nn.Tanh), LayerDesc(nn.Linear, 32, 1)]
layers = PipelineLayer(first + second, num_stages=2, loss_fn=nn.MSELoss())
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=layers.parameters())
model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(optimizer)

done = int(latest.read_text()) if latest.exists() else 0
if done:
    saved = paddle.load(str(folder / f"step-{done}-rank-{rank}.pdstate"))
    model.set_state_dict(saved["model"])
    optimizer.set_state_dict(saved["optimizer"])
    paddle.set_rng_state(saved["rng"])

for step in range(done + 1, STEPS + 1):
    rows = np.random.default_rng(step).standard_normal((BATCH, 17), np.float32)
    batch = [paddle.to_tensor(rows[:, :16]), paddle.to_tensor(rows[:, 16:])]
    loss = model.train_batch(batch, optimizer, scheduler)

    if step % SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        state["rng"] = paddle.get_rng_state()
        paddle.save(state, str(folder / f"step-{step}-rank-{rank}.pdstate"))
        dist.barrier()  # `latest` moves only once every stage has saved
        if rank == 0:
            draft = latest.with_suffix(".new")
            draft.write_text(str(step))
            draft.replace(latest)
