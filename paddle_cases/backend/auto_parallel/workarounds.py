"""The auto-parallel trainer's workarounds. Each names the `test_known` case of its bug."""

from collections.abc import Callable

from paddle import Tensor

from sameloss.suite.worker.workarounds import use


def avoids_splitting(rows: int, parts: int) -> bool:
    """A matmul's backward pass raises if its weight's shards differ in size."""
    return rows % parts != 0 and use("auto_parallel_takes_an_uneven_split")


def make_state_before_it_is_read(allocate: Callable[[], None]) -> None:
    """`state_dict` makes a fresh optimizer's state by taking a step, which decays the weights."""
    if use("reading_sharded_state_takes_no_step"):
        allocate()


def loadable(state: dict[str, Tensor], world: int) -> dict[str, Tensor]:
    """A single process loads into a distributed tensor's local value, but not into the tensor."""
    if world == 1 and use("one_process_loads_a_distributed_tensor"):
        return {key: each._local_value() if each.is_dist() else each for key, each in state.items()}
    return state
