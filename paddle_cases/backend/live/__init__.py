"""Reads anyone's live Paddle objects, apart from the checkpoint code that the suite tests."""

from sameloss.paddle_cases.backend.live import handover, hooks, models, optimizers, process, tensors
from sameloss.suite.live.reader import Reader

READER = Reader("paddle", tensors, models, optimizers, process, hooks, handover.access)
