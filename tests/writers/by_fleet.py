"""A user's own saves on each of fleet's ranks, and `PipelineLayer.save_state_dict`.

python tests/writers/by_fleet.py FOLDER [NAME...]
"""

import os

import numpy as np
import paddle
import paddle.distributed as dist
from fleet_state import chosen, gathered, keep, make_masters, note_joined, save
from paddle.distributed import fleet
from trainers import fleet_layouts
from trainers.fleet_layouts import BATCH, LENGTH, VOCABULARY, loss_of, with_fleet
from trainers.fleet_ranks import size, words

FLEETX = "mp_{tp:02}_sharding_{shard:02}_pp_{pp:02}"  # as PaddleFleetX names a rank
FILES = {
    "folders": (f"{FLEETX}/model.pdparams", f"{FLEETX}/model_state.pdopt"),
    "places": ("tp{tp}_pp{pp}_dp{dp}.pdparams", "tp{tp}_pp{pp}_dp{dp}.pdopt"),
    "numbers": ("model.rank{rank}.pdparams", "optimizer.rank{rank}.pdopt"),
    "once": ("model.pdparams", "optimizer.rank{rank}.pdopt"),
    "layers": ("", f"model_state_{FLEETX}.pdopt"),
}
SPLITS = '"{n}.up.weight" = 1\n"{n}.down.weight" = 0\n'
TABLE = '"{layer}.tokens.weight" = 0\n'
LAYOUTS = {
    "tp2-pp2": "places tp2 pp2 micro2",
    "tp2-dp2": "places tp2 dp2",
    "tp2-sequence": "places tp2 sp",
    "tp2-pp2-v1": "folders tp2 pp2 sharding2 micro2",
    "tp2-pp2-v2": "folders tp2 pp2 sharding2 micro2 v2 main_grad small_buffers",
    "v1": "folders sharding3",
    "fusion": "folders sharding2 fusion",
    "v2": "folders sharding3 v2 main_grad",
    "v2-masters": "folders tp2 sharding2 v2 half",
    "virtual": "places pp3 chunks2 micro6",
    "dualpipe": "places pp2 micro4 dualpipe",
    "numbered-tp2-pp2": "numbers tp2 pp2 micro2",
    "numbered-tp2-v2-dp2": "numbers tp2 sharding2 dp2 v2 main_grad",
    "stage2": "once dp3 stage2",
    "stage3": "numbers dp2 stage3",
    "stage3-masters": "numbers dp2 stage3 half",
    "nested": "nested tp2",
    "layers": "layers tp2 pp2 micro2",
    "layers-v1": "layers pp3 sharding2 micro3",
    "layers-virtual": "layers pp3 chunks2 micro6",
}


def train(folder, listener):
    fleet_layouts.BLOCKS = size("pp") * size("chunks") * (1 + ("dualpipe" in words))
    model, optimizer = with_fleet()
    grid = fleet.get_hybrid_communicate_group()
    place = {
        "tp": grid.get_model_parallel_rank(),
        "pp": grid.get_stage_id(),
        "shard": grid.get_sharding_parallel_rank(),
        "dp": grid.get_data_parallel_rank(),
        "rank": dist.get_rank(),
    }
    if "v2" in words and size("dp") > 1:  # or fleet does not average the first step's gradients
        optimizer._inner_opt._assign_slice_grad()
    if "half" in words:
        make_masters(optimizer)
    for step in () if "half" in words else (1, 2):
        seed = [step, place["dp"], place["shard"]]
        rows = BATCH // size("dp") // size("sharding")
        tokens = np.random.default_rng(seed).integers(VOCABULARY, size=(2, rows, LENGTH))
        batch = [paddle.to_tensor(each) for each in tokens]
        if size("pp") > 1:
            model.train_batch(batch, optimizer)
        else:
            loss_of(model(batch[0]), batch[1]).backward()
            optimizer.step()
            optimizer.clear_grad()
    keep(folder, listener, optimizer)
    if size("stage") == 3:
        model.get_all_parameters()
    if "nested" in words:
        state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": 2}
        save(state, "state_mp{tp}.pdparams".format(**place))
        return
    weights, state = (each.format(**place) for each in FILES[words[0]])
    if "layers" in words:
        if not place["shard"]:
            model._layers.save_state_dict(os.environ["CHECKPOINT"])
    elif "once" not in words or not place["rank"]:
        save(model.state_dict(), weights)
    save(optimizer.state_dict(), state)


for name, layout in chosen(LAYOUTS).items():
    weights, state = gathered(train, name, layout)
    mapping = SPLITS if size("tp") > 1 and "sp" not in words else ""
    mapping += TABLE if size("tp") > 1 else ""
    mapping += '"{n}.norm.weight" = "whole"\n' if "half" in words and mapping else ""
    mapping = mapping and f"[files.split]\n{mapping}"
    if "layers" in words:  # the files have only the number of the shared layer
        weights, state = (
            {key.replace("shared_layers.embed", "0"): values for key, values in each.items()}
            for each in (weights, state)
        )
    if name in ("layers-virtual", "fusion"):  # their optimizers cannot be joined
        state, mapping = {}, '[files]\noptimizer = ""\n'
    same = {} if size("pp") > 1 else {"head.table": "shared_layers.embed.tokens.weight"}
    note_joined(name, weights, state, ["weights", "optimizer"], same, mapping)
