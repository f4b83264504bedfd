"""A rank of Paddle's jobs. The model and its layouts are those of trainers/fleet_layouts.py."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from ports import jobs
from trainers import fleet_layouts, fleet_ranks
from trainers.fleet_ranks import size

from sameloss.paddle_cases.backend.live.optimizers import unwrap


class Rank(jobs.BaseRank):
    def start(self, job):
        endpoints = [f"127.0.0.1:{job}"] * self.world  # they only name the job, and count its ranks
        os.environ.update(
            PADDLE_TRAINER_ID=str(self.rank),
            PADDLE_TRAINERS_NUM=str(self.world),
            PADDLE_CURRENT_ENDPOINT=endpoints[self.rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        )
        dist.parallel._global_parallel_env = None  # an import may have read the parent's
        fleet_ranks.words[:] = self.words
        if self.world > 1:
            self.model, self.optimizer = fleet_layouts.with_fleet()
        else:
            self.model = fleet_layouts.Plain()
            self.optimizer = fleet_layouts.adamw(self.model)
        # The last stage builds a table of positions too, and never uses it.
        self.mapping = {"7.{p}": None} if size("pp") > 1 and "dualpipe" not in self.words else None

    def barrier(self):
        if self.world > 1:
            dist.barrier()

    def train(self, first, last):
        for step in range(first, last + 1):
            batch = self._batch(step)
            if size("pp") > 1:
                self.model.train_batch(batch, self.optimizer)
            else:
                fleet_layouts.loss_of(self.model(batch[0]), batch[1]).backward()
                self.optimizer.step()
                self.optimizer.clear_grad()

    def evaluate(self):
        """Stage 3 then has gathered parameters in place of its slices."""
        if size("stage") == 3:
            with paddle.no_grad():
                self.model._layer.shared_layers["embed"].tokens(self._batch(0)[0])
            self.model.get_all_parameters()

    def unwrap(self):
        """Keep the layer and the optimizer that the wrappers were made from."""
        self.wrappers = self.model, self.optimizer
        (self.model,) = self.model.children()
        self.optimizer = unwrap(self.optimizer)

    def overlap(self):
        self.optimizer._set_broadcast_overlap(True, self.model, 1)

    def _batch(self, step):
        replicas, replica = size("dp") * size("sharding"), 0
        if replicas > 1:
            grid = fleet.get_hybrid_communicate_group()
            replica = grid.get_data_parallel_rank() + grid.get_sharding_parallel_rank()
        share = np.split(jobs.tokens(step), replicas, 1)[replica]
        return [paddle.to_tensor(each.copy()) for each in share]


jobs.serve(Rank, fleet_ranks.ANSWERS)
