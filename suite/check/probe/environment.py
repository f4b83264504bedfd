"""Reads a trainer's process: its rank, and the versions and settings that may change rounding."""

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sameloss.suite.live.reader import Reader

LIBRARIES = (
    "numpy", "transformers", "accelerate", "peft", "trl", "lightning", "deepspeed", "megatron.core",
    "torchtitan", "torchao", "torchvision", "triton", "flash_attn", "transformer_engine",
    "paddleformers", "paddlenlp",
)  # fmt: skip
# Only these, since a baseline is committed and other variables may hold secrets.
VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO",
    "FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic",
)  # fmt: skip
# The variables in which launchers give a rank and a world size.
RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_and_world(readers: Sequence[Reader]) -> tuple[int, int]:
    for reader in readers:
        if found := reader.process.rank_and_world():
            return found
    for names in RANK_VARIABLES:
        rank, world = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and world.isdecimal():
            return int(rank), int(world)
    return 0, 1


def described(readers: Sequence[Reader]) -> dict[str, str]:
    found = {"Python": platform.python_version(), "processor": _processor()}
    for reader in readers:
        found |= reader.process.settings()
    for name in LIBRARIES:
        module = sys.modules.get(name)  # noqa: TID251 (never import a new one)
        if version := getattr(module, "__version__", None):
            found[name] = str(version)
    return found | {name: os.environ[name] for name in VARIABLES if name in os.environ}


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
