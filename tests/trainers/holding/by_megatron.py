"""megatron-core's layouts. Each starts from the checkpoint that one rank wrote."""

from functools import partial

import torch
import torch.distributed as dist
from trainers.holding import watching
from trainers.holding.watching import FOLDER, STEPS
from trainers.with_libraries.megatron_on_cpu import Training, checkpoints


def train(**layout):
    training = Training(**layout)
    start = FOLDER / f"start-{layout.get('num_moe_experts')}"
    if dist.get_world_size() == 1 and not start.exists():
        for parameter in training.models[0].parameters():  # so that no two values are equal
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
        start.mkdir()
        checkpoints.save(training.weights(), start)
    training.load_weights(checkpoints.load(training.weights(), start))
    training.optimizer.reload_model_params()
    for step in STEPS:
        training.step(step)


EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False, "moe_router_load_balancing_type": "none"}
LAYOUTS = {
    "alone": (1, train),
    "tp": (2, partial(train, tp=2)),
    "pp": (2, partial(train, pp=2)),
    "pp-virtual": (2, partial(train, pp=2, chunks=2)),
    "tp-bf16": (2, partial(train, tp=2, half=True)),
    "tp-sharded": (4, partial(train, tp=2, sharded=True)),
    "pp-sharded-bf16": (4, partial(train, pp=2, sharded=True, half=True)),
    "experts-alone": (1, partial(train, **EXPERTS)),
    "experts": (2, partial(train, ep=2, **EXPERTS)),
}
if __name__ == "__main__":  # a save starts a process, which imports this module
    watching.run(LAYOUTS)
