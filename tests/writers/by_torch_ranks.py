"""One `torch.save` file for each of four ranks, as verl and hand-written trainers save them.

What is noted comes from `full_tensor`, and for FSDP1 from its own full state.
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from in_torch import on_ranks
from loaded import OUT, note
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

RANKS, FSDP1 = 4, fsdp.FullyShardedDataParallel
VERL = "{}_world_size_4_rank_{}.pt"


def new_model(width=5):
    """Four ranks divide none of its sizes, and some get nothing of the last layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 3), nn.Linear(3, 1))
    model.register_buffer("shift", torch.randn(3))
    return model


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(2):
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
    return optimizer


def full(state):
    if isinstance(state, dict):
        return {key: full(each) for key, each in state.items()}
    return state.full_tensor() if isinstance(state, DTensor) else state


def save(name, files, whole, own=None, **facts):
    """`files` has this rank's states by their paths, and `own` what stays under such a path."""
    for path, state in files.items():
        (OUT / name / path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, OUT / name / path)
    dist.all_gather_object(gathered := [None] * RANKS, (next(iter(files)), own or {}))
    if dist.get_rank() == 0:
        left = {f"{path[:-3]}/": each for _, own in gathered for path, each in own.items()}
        note(name, whole | left, **({"last": gathered[-1][0]} | facts))


def like_verl(name, model, optimizer, whole, own=None):
    rank, rng = dist.get_rank(), torch.Generator().manual_seed(dist.get_rank()).get_state()[:16]
    extra = {VERL.format("extra_state", rank): {"rng": {"cpu": rng.clone()}}}
    files = {VERL.format("model", rank): model, VERL.format("optim", rank): optimizer}
    save(name, files | extra, whole, extra | (own or {}), parameters=45, step=2)


def with_fsdp2(rank):
    model = fsdp.fully_shard(new_model(), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = trained(model).state_dict()
    whole = {"": full(model.state_dict()), "optimizer/": full(optimizer)}
    like_verl("verl-fsdp2", model.state_dict(), optimizer, whole)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    model = fsdp.fully_shard(new_model().bfloat16(), mesh=mesh)
    files = {f"rank_{rank}/model.pt": model.state_dict()}
    save("hsdp", files, {"": full(model.state_dict())}, parameters=45)

    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    uneven, model = (parallelize_module(new_model(n), mesh["inner"], plan) for n in (6, 8))
    for each in (uneven, model):
        fsdp.fully_shard(each, mesh=mesh["outer"])
    # Torch 2.8's `full_tensor` puts these rows in a wrong order, so the model itself is noted.
    files = {f"model_dp{rank // 2}_tp{rank % 2}.pt": uneven.state_dict()}
    save("tp-fsdp2-uneven", files, {"": new_model(6).state_dict()}, last=None)
    assert isinstance(model[0].weight.placements[0], _StridedShard)
    state = {"net": model.state_dict(), "adam": trained(model).state_dict(), "epoch": 7}
    own = {"losses": torch.full((2,), float(rank)), "rank": rank}
    path = f"checkpoint_rank{rank:02}.pt"
    save("tp-fsdp2", {path: state | own}, {"": full(state)}, {path: own})


def placed_by_hand(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    table, line = torch.arange(88.0).reshape(8, 11), init_device_mesh("cpu", (RANKS,))
    both = [Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(1)], [Replicate()] * 2
    state = {str(n): distribute_tensor(table, mesh, each) for n, each in enumerate(both)}
    state["parameter"] = nn.Parameter(distribute_tensor(table, mesh["a"], [Shard(1)]))
    state["flattened"] = distribute_tensor(table, mesh._flatten(), [Shard(1)])
    state["empty"] = distribute_tensor(table[:0], line, [Shard(1)])
    state["scalar"] = distribute_tensor(table[1, 1].clone(), line, [Replicate()])
    whole = full(state)
    # Transformers packs two matrices in this way. Older versions of Torch cannot gather it.
    packed = [_StridedShard(0, split_factor=2)]
    local = table[[rank, rank + 4]]
    state["packed"] = DTensor.from_local(local, line, packed, shape=table.shape, stride=(11, 1))
    save("by-hand", {f"weights-{rank}.pt": state}, {"": whole | {"packed": table}})
    (OUT / "partial").mkdir(exist_ok=True)
    summed = {"fc.weight": state["0"], "sum": DTensor.from_local(table, line, [Partial()])}
    torch.save(summed, OUT / f"partial/model_rank{rank}.pt")


def with_fsdp1(rank):
    """Without a mesh its state has ShardedTensors. verl saves the optimizer's flat shards."""
    for name, mesh in (("fsdp1", None), ("verl-fsdp1", init_device_mesh("cpu", (RANKS,)))):
        model = FSDP1(new_model(), device_id=torch.device("cpu"), device_mesh=mesh)
        optimizer = trained(model)
        whole = {"": {key: each.clone() for key, each in model.state_dict().items()}}
        moments = FSDP1.optim_state_dict(model, optimizer)
        with FSDP1.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
            if mesh:
                own = {VERL.format("optim", rank): optimizer.state_dict()}
                like_verl(name, model.state_dict(), optimizer.state_dict(), whole, own)
            else:
                files = {f"model_rank{rank}.pt": model.state_dict()}
                files[f"optimizer_rank{rank}.pt"] = FSDP1.optim_state_dict(model, optimizer)
                save(name, files, whole | {"optimizer/": moments}, parameters=45, step=2)


def in_two_stages(rank):
    """Each stage's optimizer numbers its parameters from 0."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    torch.manual_seed(rank // 2)
    stage = nn.Sequential(OrderedDict({f"layer{rank // 2}": nn.Linear(3, 3)}))
    optimizer = trained(fsdp.fully_shard(stage, mesh=mesh["dp"])).state_dict()
    dist.all_gather_object(stages := [None] * RANKS, full(stage.state_dict()))
    files = {f"optimizer_rank{rank}.pt": optimizer, f"model_rank{rank}.pt": stage.state_dict()}
    save("stages", files, {"": stages[0] | stages[-1]}, others="optimizer_rank")


def write(rank):
    in_two_stages(rank)
    with_fsdp2(rank)
    placed_by_hand(rank)
    with_fsdp1(rank)


on_ranks(RANKS, write)
