"""Puts the parts of this framework's reader together."""

from sameloss.suite.live.reader import Reader
from sameloss.torch_cases.backend.live import handover, hooks, models, optimizers, process, tensors

READER = Reader("torch", tensors, models, optimizers, process, hooks, handover.access)
