"""Reads anyone's live Torch objects, apart from the checkpoint code that the suite tests."""

from sameloss.suite.live.reader import Reader
from sameloss.torch_cases.backend.live import handover, hooks, models, optimizers, process, tensors

READER = Reader("torch", tensors, models, optimizers, process, hooks, handover.access)
