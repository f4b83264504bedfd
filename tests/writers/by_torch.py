"""`torch.save`, safetensors and each form of DCP, in every type that they write."""

import argparse
import collections
import enum
import inspect
import pathlib
import random

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from in_torch import load, load_dcp, on_two_ranks
from loaded import OUT, note
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

COMMON = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
NEWER = ["float8_e4m3fn", "float8_e5m2", "uint16", "uint32", "uint64", "complex64"]
RARE = ["complex128", "complex32", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
TABLE = torch.linspace(-9, 9, 35).reshape(7, 5)
HAS_RANK_LOCAL = "use_collectives" in inspect.signature(dcp.save).parameters
HAS_SHARDS = "save_distributed" in inspect.signature(dcp.HuggingFaceStorageWriter).parameters


class Stage(enum.Enum):
    FIT = "fit"


def of_types(names):
    return {n: (TABLE.abs() if "u" in n else TABLE).to(getattr(torch, n)).clone() for n in names}


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 4)).square().sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
        "rng": [torch.get_rng_state(), np.random.RandomState(0).get_state(), random.getstate()],
        "args": argparse.Namespace(stage=Stage.FIT, out=pathlib.Path("out")),
        "step": 12,
    }


def files():
    views = {"turned": TABLE.T, "rows": TABLE[2:4], "column": TABLE[:, 1], "scalar": TABLE[1, 1]}
    views |= {"expanded": TABLE[0].expand(3, 5), "empty": TABLE[:0], "long": torch.randn(200_000)}
    views |= {"parameter": torch.nn.Parameter(TABLE), "conjugate": (TABLE * 1j).conj()}
    views |= {"by_default": collections.defaultdict(list, a=[TABLE]), "numpy": TABLE.numpy().T}
    for name, state, options in (
        ("types.pt", of_types(COMMON + NEWER + RARE) | views, {}),
        ("protocol-5.pt", of_types(COMMON) | views, {"pickle_protocol": 5}),
        ("no-zip.bin", of_types(COMMON) | views, {"_use_new_zipfile_serialization": False}),
    ):
        torch.save(state, OUT / name, **options)
        note(name, {"": load(OUT / name)})
    torch.save(training_state(), OUT / "training.pt")
    everything = ["weights", "optimizer", "scheduler", "generators", "scaler"]
    note("training.pt", {"": load(OUT / "training.pt")}, step=12, parameters=28, state=everything)
    safetensors.torch.save_file(of_types(COMMON + NEWER), OUT / "types.safetensors")
    note("types.safetensors", {"": safetensors.torch.load_file(OUT / "types.safetensors")})


def distributed(rank):
    mesh = init_device_mesh("cpu", (2,))
    state = {n: distribute_tensor(t, mesh, [Shard(0)]) for n, t in of_types(COMMON[:4]).items()}
    state |= {"columns": distribute_tensor(TABLE, mesh, [Shard(1)])}
    whole = state | of_types(COMMON[4:] + NEWER[:2]) | {"epoch": 3, "nested": {"betas": (0.9, 1)}}
    dcp.save(whole, checkpoint_id=OUT / "dcp")
    writer = dcp.FileSystemWriter(
        OUT / "dcp-safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(whole, storage_writer=writer)
    places = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    own = {"copied": distribute_tensor(TABLE, mesh, [Replicate()]), "columns": state["columns"]}
    own["sharded"] = sharded_tensor.full(places, (4, 3), rank + 1.0)
    (OUT / "by-rank").mkdir(exist_ok=True)
    torch.save(own, OUT / f"by-rank/model-{rank}.pt")
    if HAS_RANK_LOCAL:
        dcp.save(whole, checkpoint_id=OUT / "dcp-rank-local", use_collectives=False)
    for name, joins in (("dcp-shards", False), ("dcp-huggingface", True)) if HAS_SHARDS else ():
        writer = dcp.HuggingFaceStorageWriter(
            str(OUT / name), save_distributed=True, enable_consolidation=joins
        )
        dcp.save(state, storage_writer=writer)


files()
on_two_ranks(distributed)
# Torch's loader takes a rank-local DCP only on its own ranks, and none of the safetensors form.
saved = load_dcp(OUT / "dcp")
for name in ("dcp", "dcp-safetensors", *["dcp-rank-local"] * HAS_RANK_LOCAL):
    note(name, {"": saved})
for name in ("dcp-shards", "dcp-huggingface") if HAS_SHARDS else ():
    state = {key: torch.empty_like(saved[key]) for key in (*COMMON[:4], "columns")}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(OUT / name)), no_dist=True)
    note(name, {"": state})
