"""torchtitan's CheckpointManager and containers, under FSDP2. Its Trainer needs a GPU."""

import torch
from in_torch import load_dcp, on_two_ranks
from loaded import OUT, note
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw


class Progress:
    def state_dict(self):
        return {"step": 2, "ntokens_seen": 8}

    def load_state_dict(self, state):
        raise AssertionError("nothing is loaded here")


def train(rank):
    model = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    settings = default_adamw()
    settings.implementation = "for-loop"
    optimizers = settings.build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(
        optimizers=optimizers, training_steps=9
    )
    loader = StatefulDataLoader(torch.ones(4, 7), batch_size=2)
    manager = CheckpointManager.Config(enable=True, interval=2).build(
        dataloader=loader,
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        states={"train_state": Progress()},
        sd_adapter=None,
        base_folder=str(OUT),
    )
    for batch in loader:
        model(batch).sum().backward()
        optimizers.step()
        schedulers.step()
    manager.save(2)
    manager.close()


on_two_ranks(train)
name, facts = "checkpoint/step-2", {"writer": "torchtitan", "last": ".metadata"}
state = ["weights", "optimizer", "scheduler"]
note(name, {"": load_dcp(OUT / name)}, step=2, parameters=58, state=state, **facts)
