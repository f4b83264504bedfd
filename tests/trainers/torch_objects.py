"""Shows the probe Torch's kinds of object, on two ranks, and asserts what it makes of them.

Arguments: a file for the ranks to meet at.
"""

import os
import sys
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor

from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.object_search import Search
from sameloss.suite.check.probe.observation import Observation
from sameloss.suite.check.probe.values import Values
from sameloss.suite.check.runner.saved_files import read_files
from sameloss.suite.live.pieces import PIECE
from sameloss.torch_cases.backend.live.reader import READER

CPU = torch.device("cpu")


def marks_of(batch=None, loss=None, **given):
    objects = Inventory([READER])
    for role, value in given.items():
        objects.give(role, value)
    seen = Observation(objects)
    Values([READER]).mean(loss), seen.tensors.sampled_gradients(), seen.tensors.sampled_weights()
    state = seen.generators() | seen.modes() | seen.tensors.updated() | seen.tensors.buffers()
    state |= seen.tensors.gradients()
    marks = {key.path: mark for key, mark in (state | seen.optimizers()).items()}
    return marks | {"data/batch": Values([READER]).fingerprint(batch)}


def tensors():
    def mark(tensor):
        return marks_of(batch=tensor)["data/batch"]

    for shape in [(7, 5), (3, PIECE // 2 + 1), (2, PIECE + 3)]:
        turned = torch.rand(shape[::-1]).T
        assert mark(turned) == mark(turned.contiguous()) == mark(turned.numpy())
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.complex64):
        zeros = torch.zeros(5001, dtype=dtype)
        before, zeros[-1] = mark(zeros), 1
        assert before != mark(zeros) and mark(zeros[1:-1]) == mark(zeros[:-2])
    assert mark(torch.eye(3).to_sparse()) != mark((2 * torch.eye(3)).to_sparse())
    assert mark(torch.empty(3, device="meta")) == mark(torch.empty(0))
    assert (
        Values([READER]).mean([torch.tensor(1.0, dtype=torch.bfloat16), torch.tensor([2.0])]) == 1.5
    )


def cuda_generators():
    """On a made-up box of three GPUs, of which the trainer has used only the second."""
    torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 3
    torch._C._cuda_hasPrimaryContext = lambda index: index == 1
    torch.cuda.get_rng_state = lambda index=0: torch.tensor([index], dtype=torch.uint8)
    found = READER.process.generators()
    assert (list(found), found["CUDA:1"]) == (["Torch", "CUDA:1"], bytes([1]))


def train(kind, watched):
    """Only rank 0 is watched, so a collective in the probe would put the two out of step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4))
    layers, losses, history = model, [], []
    if kind == "fsdp1":
        model = layers = FullyShardedDataParallel(model, device_id=CPU, use_orig_params=True)
    elif kind == "fsdp2":
        fully_shard(model)
    elif kind == "zero":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        shape = torch.zeros(2, 4, requires_grad=True)
        model = PipelineStage(layers, rank, 2, CPU, input_args=shape, output_args=shape)
        schedule = ScheduleGPipe(model, 2, nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(layers.parameters())
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(layers.parameters(), torch.optim.AdamW, lr=0.01)
    for _ in range(2):
        batch = torch.randn(4, 4)
        if kind == "pipeline":
            schedule.step(target=batch) if rank else schedule.step(batch)
        else:
            losses.append(model(batch).square().mean())
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        if watched and rank == 0:
            history.append(marks_of(model=model, optimizer=optimizer, batch=batch, loss=losses))
    if history:
        first, second = history
        moved = {key for key in first if first[key] != second[key]}
        assert second["optimizer/step count"] == "2", (kind, second)
        assert any(key.startswith("parameters/") and "0.weight" in key for key in moved), kind
        assert any(key.endswith("weight/exp_avg") for key in moved), kind
    held = (p.to_local() if isinstance(p, DTensor) else p for p in layers.parameters())
    return [part.tolist() for part in held], torch.get_rng_state().tolist()


def saved_generators():
    """A saved state has the fingerprint of the generator in memory, which tells whose it is."""
    own, folder = torch.Generator().manual_seed(1), Path(sys.argv[1]).parent
    torch.save({"a": torch.get_rng_state(), "b": own.get_state()}, folder / "last.pt")
    saved = read_files(folder, ["last.pt"], [])["last.pt"]
    assert saved["a"].fingerprint == marks_of()["rng/Torch"]
    assert saved["b"].fingerprint == Values([READER]).generator(own)


def searches():
    """A model stands for its layers, and what else it holds is found by itself."""
    outer, search = nn.Sequential(nn.Sequential(nn.Linear(1, 1))), Search([READER])
    outer[0][0].noise, outer[0].unregistered = torch.Generator(), [nn.Linear(1, 1)]
    for is_whole in (True, False):
        names = {each.name for each in search.run(is_whole) if each.name.startswith("outer")}
        assert names == {"outer", "outer.0.0.noise", "outer.0.unregistered[0]"}, names


child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
for kind in ("fsdp1", "fsdp2", "zero", "pipeline"):
    assert train(kind, watched=True) == train(kind, watched=False), kind
dist.barrier()
dist.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
    tensors()
    saved_generators()
    searches()
    cuda_generators()
    assert "paddle" not in sys.modules
