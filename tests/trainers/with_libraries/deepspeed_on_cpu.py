"""Imports DeepSpeed so that it runs on a CPU, over gloo."""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
deepspeed = importlib.import_module("deepspeed")
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # needs a compiler
