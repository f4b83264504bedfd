"""The auto-parallel trainer's workarounds. Each names the `test_known` case of its bug."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from sameloss.suite.worker.workarounds import use


def avoids_splitting(rows: int, parts: int) -> bool:
    """Whether to keep a weight whole: a matmul's backward pass raises on shards of unequal size."""
    return rows % parts != 0 and use("auto_parallel_takes_an_uneven_split")


def keep_linear_gradients_partial(sharding: str | None) -> None:
    """Avoid a CUDA build's `linear_v2`: it replicates its gradients, so stage 2 shards none."""
    if sharding == "stage2" and _calls_linear_v2() and use("linear_leaves_gradients_partial"):
        paddle.set_flags({"FLAGS_use_legacy_linear": True})


def _calls_linear_v2() -> bool:
    """That depends on the version, the build and a flag, and not on the device. So try it."""
    one = paddle.to_tensor([[1.0]], stop_gradient=False)
    return "LinearV2" in paddle.nn.functional.linear(one, one, paddle.ones([1])).grad_fn.name()


def make_state_before_it_is_read(allocate: Callable[[], None]) -> None:
    """Allocate a fresh optimizer's state, or `state_dict` takes a step that decays the weights."""
    if use("reading_sharded_state_takes_no_step"):
        allocate()


def loadable(state: dict[str, Tensor], world: int) -> dict[str, Tensor]:
    """The tensors to load into: a single process fills only a distributed tensor's local value."""
    if world == 1 and use("one_process_loads_a_distributed_tensor"):
        return {key: each._local_value() if each.is_dist() else each for key, each in state.items()}
    return state
