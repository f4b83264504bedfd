"""Puts the parts of this framework's reader together."""

from sameloss.paddle_cases.backend.live import handover, hooks, models, optimizers, process, tensors
from sameloss.suite.live.reader import Reader

READER = Reader("paddle", tensors, models, optimizers, process, hooks, handover.access)
