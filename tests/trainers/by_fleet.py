"""A small language model under fleet, written for GPUs. It resumes in any layout, by flex.

    python -m paddle.distributed.launch --gpus 0,1 by_fleet.py FOLDER tp|pp|sharding none|moments

With `moments`, one bias's Adam moments are zeroed after the load.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as parallel

VOCABULARY, WIDTH, HIDDEN, LENGTH = 16, 8, 12, 6
STEPS, SAVE_EVERY, BATCH = 100, 4, 8
folder, layout, lost = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
latest, world = folder / "latest", dist.get_world_size()


class Embedding(nn.Layer):
    def __init__(self):
        super().__init__()
        self.tokens = parallel.VocabParallelEmbedding(VOCABULARY, WIDTH)

    def forward(self, tokens):
        return self.tokens(tokens)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = parallel.ColumnParallelLinear(WIDTH, HIDDEN, has_bias=True, gather_output=False)
        self.down = parallel.RowParallelLinear(HIDDEN, WIDTH, input_is_parallel=True)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits, labels)


paddle.set_device("gpu")
strategy = fleet.DistributedStrategy()
degree = {"tp": "mp_degree", "pp": "pp_degree", "sharding": "sharding_degree"}[layout]
strategy.hybrid_configs = {"dp_degree": 1, degree: world}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": BATCH // 2}
fleet.init(is_collective=True, strategy=strategy)
grid = fleet.get_hybrid_communicate_group()
paddle.seed(0)

described = [parallel.LayerDesc(kind) for kind in (Embedding, Block, Block)]
described.append(parallel.LayerDesc(parallel.ColumnParallelLinear, WIDTH, VOCABULARY))
if layout == "pp":
    layers = parallel.PipelineLayer(described, topology=grid.topology(), loss_fn=loss_of)
else:
    layers = nn.Sequential(*(each.build_layer() for each in described))
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
adamw = paddle.optimizer.AdamW(
    scheduler, parameters=layers.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
)
model, optimizer = layers, adamw
if world > 1:
    model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(adamw)


def sharded_state():
    weights = layers.sharded_state_dict()
    return weights | optimizer.sharded_state_dict(weights)


done = int(latest.read_text()) if latest.exists() else 0
if done:
    # Flex loads only into tensors that exist.
    adamw._create_accumulators(
        paddle.static.default_main_program().global_block(), adamw._parameter_list
    )
    dist.load_state_dict(state := sharded_state(), str(folder / f"step-{done}"))
    scheduler.set_state_dict(paddle.load(str(folder / f"step-{done}" / "scheduler.pdstate")))
    for name, each in state.items():
        if lost == "moments" and name.startswith("2.norm.bias.moment"):
            each.local_tensor.zero_()

for step in range(done + 1, STEPS + 1):
    rows = np.random.default_rng(step).integers(VOCABULARY, size=(BATCH, LENGTH + 1))
    rows = np.split(rows, world)[dist.get_rank()] if layout == "sharding" else rows
    tokens, labels = (paddle.to_tensor(each.copy()).cuda() for each in (rows[:, :-1], rows[:, 1:]))
    if layout == "pp":
        loss = model.train_batch([tokens, labels], optimizer, scheduler)
    else:
        loss = loss_of(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        scheduler.step()
    paddle.device.synchronize()
    print(step, loss.item(), f"{paddle.device.cuda.max_memory_allocated()} bytes")

    if step % SAVE_EVERY == 0:
        dist.save_state_dict(sharded_state(), str(folder / f"step-{step}"))
        if world > 1:
            dist.barrier()
        if dist.get_rank() == 0:
            paddle.save(scheduler.state_dict(), str(folder / f"step-{step}" / "scheduler.pdstate"))
            latest.with_suffix(".new").write_text(str(step))
            latest.with_suffix(".new").replace(latest)
