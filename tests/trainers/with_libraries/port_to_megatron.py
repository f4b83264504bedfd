"""megatron-core's GPT, on ranks that it forks: `port_to_megatron.py RANKS TP PP`.

With data-parallel ranks, it has the distributed optimizer.
"""

import sys

import torch
from trainers.forked import fork_torch_ranks
from trainers.with_libraries.megatron_on_cpu import Training

world, tp, pp = map(int, sys.argv[1:])
fork_torch_ranks(world)
torch.manual_seed(0)
training = Training(tp, pp, sharded=world > tp * pp)
for step in range(20):
    training.step(step)
