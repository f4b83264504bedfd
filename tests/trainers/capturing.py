"""Asserts that `check`'s hooks read nothing while a framework says that it captures a graph.

Argument: the framework. Only its answer to that question, and the replay, are made up.
"""

import importlib
import sys
from unittest.mock import Mock

from sameloss.suite.backend import backend_for

backend, framework = backend_for(sys.argv[1]), importlib.import_module(sys.argv[1])
listener, capturing = Mock(), Mock()
if backend.name == "torch":
    framework.cuda.CUDAGraph.replay = lambda _: None
backend.reader().hooks.install(lambda: listener)
layer = framework.nn.Linear(2, 2)
backend.reader().hooks.watch(layer, listener.enters, listener.leaves)
batch = framework.ones([1, 2])
if backend.name == "torch":
    optimizer = framework.optim.SGD(layer.parameters())
    framework.cuda.is_initialized = lambda: True
    framework.cuda.is_current_stream_capturing = capturing
else:
    optimizer = framework.optimizer.SGD(parameters=layer.parameters())
    framework.base.core.is_cuda_graph_capturing = capturing


def reports_of_a_step(is_captured):
    capturing.return_value = is_captured
    listener.reset_mock()
    layer(batch).sum().backward()
    optimizer.step()
    return " ".join(name for name, _, _ in listener.mock_calls)


assert reports_of_a_step(is_captured=True) == "warm_up_ends"
reports = reports_of_a_step(is_captured=False)
assert reports == "forward enters leaves backward backward_ends update_starts update_ends", reports
if backend.name == "torch":
    listener.reset_mock()
    framework.cuda.CUDAGraph.replay(None)
    assert [name for name, _, _ in listener.mock_calls] == ["replay_starts"]
