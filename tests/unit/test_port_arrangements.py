"""Where a port's tensors lie in the original's, by their values."""

import numpy as np
import pytest

from sameloss.common.state.blocks import area
from sameloss.common.state.columns import Columns, pooled
from sameloss.common.state.dtypes import recast
from sameloss.common.state.locating import locate

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.normal(0, 0.02, (rows, 32)).astype("float32") for rows in (32, 16, 16))
BY_HEAD = np.concatenate([each.reshape(2, -1, 32) for each in (Q, K, V)], 1).reshape(64, 32)
ARRANGED = {
    "by head": BY_HEAD,
    "transposed": BY_HEAD.T,
    "rows of a shard": BY_HEAD[32:],
    "columns of a shard": Q[:, 16:],
    "side by side": np.hstack([K, V]),
    "every other head's columns": Q.reshape(32, 4, 8)[:, ::2].reshape(32, 16),
    "rotary pairs": Q.reshape(4, 2, 4, 32).swapaxes(1, 2).reshape(32, 32),
    "padded": np.vstack([Q, np.zeros((8, 32), "float32")]),
}


def located(tensors, sources, dtype="float32"):
    def readers(named):
        rounded = {
            n: recast(recast(t, "float32", dtype), dtype, "float32") for n, t in named.items()
        }
        return {name: np.ascontiguousarray(each).copy for name, each in rounded.items()}

    return locate(readers(tensors), readers(sources))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ARRANGED)
def test_the_values_show_the_arrangement(name, dtype):
    sources, rebuilt = {"q": Q, "k": K, "v": V}, np.zeros(ARRANGED[name].shape, "float32")
    for block in located({name: ARRANGED[name]}, sources, dtype)[name]:
        block.within(rebuilt)[...] = block.within_source(sources[block.source])
    np.testing.assert_array_equal(rebuilt, ARRANGED[name])


def test_other_values_are_not_found():
    assert located({"other": Q + 1, "zeros": 0 * Q}, {"q": Q, "zeros": 0 * Q}) == {}


def test_rows_of_zeros_go_with_their_neighbours():
    table = Q.copy()
    table[[0, 5, 15]] = 0
    assert area(located({"shard": table[:16]}, {"table": table})["shard"]) == 16 * 32


def test_layers_that_start_as_copies_are_taken_in_turn():
    found = located({"a": Q[:16], "b": Q[:16]}, {"first": Q, "second": Q})
    assert [blocks[0].source for blocks in found.values()] == ["first", "second"]


def test_columns_are_the_same_in_any_split_and_show_a_change():
    values = RANDOM.normal(size=(4, 6, 5))
    whole = Columns.of(values, 0).flat
    for parts in (np.split(values, [1]), np.split(values, 2, 1), [values, values.swapaxes(0, 1)]):
        np.testing.assert_allclose(pooled([Columns.of(p, 0) for p in parts]).flat, whole)
    values[2, 3, 1] += 0.01
    assert not np.allclose(Columns.of(values, 0).flat, whole)
