"""Where a port's tensors lie in the original's: by their values, and by a mapping in a file."""

import json

import numpy as np
import pytest

from sameloss.common.checkpoint import mapping
from sameloss.common.errors import UsageError
from sameloss.common.state.blocks import area, joined
from sameloss.common.state.columns import Columns, pooled
from sameloss.common.state.dtypes import recast
from sameloss.common.state.locating import locate
from sameloss.suite.portable.links import _regroup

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


def test_groups_interleave_the_same_in_a_check_and_in_a_hand_over():
    fused = np.zeros_like(BY_HEAD)
    for _, start, part, first, count in joined([64], [32, 16, 16], 2):
        fused[start : start + count] = (Q, K, V)[part][first : first + count]
    np.testing.assert_array_equal(fused, BY_HEAD)
    np.testing.assert_array_equal(_regroup([Q, K, V], [(64, 32)], 2)[0], BY_HEAD)
    for part, right in zip(
        _regroup([fused], [Q.shape, K.shape, V.shape], 2), (Q, K, V), strict=True
    ):
        np.testing.assert_array_equal(part, right)


def test_columns_are_the_same_in_any_split_and_show_a_change():
    values = RANDOM.normal(size=(4, 6, 5))
    whole = Columns.of(values, 0).flat
    for parts in (np.split(values, [1]), np.split(values, 2, 1), [values, values.swapaxes(0, 1)]):
        np.testing.assert_allclose(pooled([Columns.of(p, 0) for p in parts]).flat, whole)
    values[2, 3, 1] += 0.01
    assert not np.allclose(Columns.of(values, 0).flat, whole)


TOML = """
"{a}.qkv.{p}" = { parts = ["{a}.q.{p}", "{a}.k.{p}"], shares = [2, 1], groups = 2 }
"gate + up" = "both"
new = []
"" = ["old.{p}"]
"""
TABLE = {
    "{a}.qkv.{p}": {"groups": 2, "parts": ["{a}.q.{p}", "{a}.k.{p}"], "shares": [2, 1]},
    "gate + up": "both",
    "new": None,
    "": ["old.{p}"],
}


@pytest.mark.parametrize(("name", "text"), [("m.toml", TOML), ("m.json", json.dumps(TABLE))])
def test_a_file_has_the_rules_of_a_dict(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    rules = mapping.Rules(tmp_path / name)
    assert rules.apply(["x.qkv.w", "gate", "up", "new"]) == (
        [
            mapping.Match(("x.qkv.w",), ("x.q.w", "x.k.w"), (2, 1), groups=2),
            mapping.Match(("gate", "up"), ("both",)),
        ],
        [],
    )
    assert rules.leaves_out("old.weight")


def test_the_most_specific_rule_of_a_file_wins(tmp_path):
    (tmp_path / "m.json").write_text('{"layer{n}.{p}": "{n}.{p}", "layer1.{p}": "first.{p}"}')
    matches, _ = mapping.Rules(tmp_path / "m.json").apply(["layer1.w", "layer2.w"])
    assert [each.stored for each in matches] == [("first.w",), ("2.w",)]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("m.toml", None, "No such file"),
        ("m.toml", b"", "no table of rules"),
        ("m.toml", b"a = ", "Invalid value"),
        ("m.toml", b'fc.weight = "head.weight"', "a name needs quotes"),
        ("m.toml", b'a = { parts = ["b", "c"], groups = 0 }', "whole numbers from 1 up"),
        ("m.toml", b'a = { parts = ["b", "c"], shares = [1] }', "a share for each"),
        ("m.toml", b"a = 3", "not 3"),
        ("m.toml", 'a = "b"'.encode("utf-16"), "not in UTF-8"),
        ("m.json", b'{"a": "b", "a": "c"}', "a is there 2 times"),
        ("m.json", b"[1]", "no table of rules"),
        ("m.json", b"[" * 100_000, "recursion"),
        ("m.json", b" " * (mapping.MAX_BYTES + 1), "more than 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, name, content, problem):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"^cannot use the mapping .*{name}: .*{problem}.*$"):
        mapping.read(tmp_path / name)
