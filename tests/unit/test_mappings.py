"""Mappings: their rules and files, and what they do to tensors in a hand-over and in a check."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from sameloss.common.checkpoint.formats.slicing import computed
from sameloss.common.checkpoint.mapping.arranging import Arrangement
from sameloss.common.checkpoint.mapping.files import MAX_BYTES, load_mapping
from sameloss.common.checkpoint.mapping.rules import Match
from sameloss.common.errors import UsageError
from sameloss.suite.check.against.arrangements import mapped

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.normal(size=(rows, 6)) for rows in (8, 4, 4))
BY_HEAD = np.concatenate([each.reshape(2, -1, 6) for each in (Q, K, V)], 1).reshape(16, 6)
GATE, UP = RANDOM.normal(size=(2, 3, 4, 6))  # of three experts
FUSED = np.concatenate([GATE, UP], 1)


def named(names):
    return dict.fromkeys(names, ())


def apart(**stacks):
    return {f"e.{n}.{name}": each[n] for n in range(3) for name, each in stacks.items()}


# A rule, the model's tensors and the stored ones.
ARRANGED = {
    "split by head": (
        {"qkv": {"q": 2, "k": 1, "v": 1, "groups": 2}},
        {"qkv": BY_HEAD},
        {"q": Q, "k": K, "v": V},
    ),
    "fused by head": (
        {("q", "k", "v"): {"qkv": 1, "groups": 2}},
        {"q": Q, "k": K, "v": V},
        {"qkv": BY_HEAD},
    ),
    "transposed": ({"kv": ("k.T", "v.T")}, {"kv": np.vstack([K, V]).T}, {"k": K, "v": V}),
    "stacked": ({("e.{*}.gate", "e.{*}.up"): "e"}, apart(gate=GATE, up=UP), {"e": FUSED}),
    "unstacked": ({"e": ("e.{*}.gate", "e.{*}.up")}, {"e": FUSED}, apart(gate=GATE, up=UP)),
    "stacked vectors": ({"e.{*}.bias": "e"}, apart(bias=GATE[:, 0]), {"e": GATE[:, 0]}),
    "unstacked vectors": ({"e": "e.{*}.bias"}, {"e": GATE[:, 0]}, apart(bias=GATE[:, 0])),
    "stacked and transposed": ({"e.{*}.up": "e.T"}, apart(up=UP), {"e": UP.swapaxes(1, 2)}),
    "unstacked, transposed and interleaved": (
        {"e": {"e.{*}.gate.T": 1, "e.{*}.up.T": 1, "groups": 4}},
        {"e": np.stack([GATE, UP], 2).reshape(3, 8, 6).swapaxes(1, 2)},
        apart(gate=GATE, up=UP),
    ),
}


def only_match(rule, own):
    (match,), problems = load_mapping(rule).apply({name: each.shape for name, each in own.items()})
    assert not problems
    return match


@pytest.mark.parametrize("name", ARRANGED)
def test_a_rule_arranges_stored_tensors_in_both_directions(name):
    rule, own, stored = ARRANGED[name]
    match = only_match(rule, own)
    arrangement = Arrangement.of(match, [own[each].shape for each in match.own])
    sides = [own[each] for each in match.own], [stored[each] for each in match.stored]
    for move, (given, right) in (
        (arrangement.to_stored, sides),
        (arrangement.from_stored, sides[::-1]),
    ):
        moved = move([computed("float64", each.shape, each.copy) for each in given])
        for tensor, values in zip(moved, right, strict=True):
            np.testing.assert_array_equal(tensor.read(), values, strict=True)


@pytest.mark.parametrize("name", ARRANGED)
def test_a_rule_means_the_same_in_a_check(name):
    rule, own, stored = ARRANGED[name]
    original, port = (SimpleNamespace(tensors=each) for each in (stored, own))
    rebuilt = {name: np.zeros(each.shape) for name, each in stored.items()}
    for claim in mapped(original, port, only_match(rule, own)):
        for block in claim.blocks:
            values = np.ascontiguousarray(own[claim.port])
            block.within_source(rebuilt[claim.source])[...] = block.within(values)
    np.testing.assert_equal(rebuilt, stored)


def test_a_stack_needs_every_expert_in_one_shape():
    rules = load_mapping({"e.{*}": "e"})
    assert rules.apply(named(["e.0", "e.2"]))[1][0].startswith("e.1 is to be joined into e, but")
    (match,), _ = rules.apply(named(["e.1", "e.0"]))
    assert match.own == ("e.0", "e.1")
    with pytest.raises(UsageError, match=r"the rows of \[2\] \+ \[3\] do not join"):
        Arrangement.of(match, [(2,), (3,)])


def test_a_file_says_how_a_checkpoint_stores_its_tensors(tmp_path):
    (tmp_path / "m.toml").write_text(
        '[files]\nsplit = {"{p}" = "whole", "{a}.up" = 1}\ntransposed = {"{a}.up" = true}'
    )
    storage = load_mapping(tmp_path / "m.toml").storage
    assert [storage.split_of(name) for name in ("x.up", "x.norm")] == [(1, (1,)), "whole"]
    assert [storage.is_transposed(name) for name in ("x.up", "x.norm")] == [True, None]


def test_patterns_count_and_the_first_rule_wins():
    rules = load_mapping({"layer1.{p}": "first.{p}", "layer{n}.{p}": "stages.{n-1}.{p}"})
    matches, found = rules.apply(named(["layer1.a.b", "layer10.a.b", "other"]))
    assert [match.stored for match in matches] == [("first.a.b",), ("stages.9.a.b",), ("other",)]
    assert (matches[2], found) == (Match(("other",), ("other",)), [])


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (["a"], "must be a dict"),
        ({"a": 3}, "has names, or tuples of names, not 3"),
        ({"a.{p}": "b.{q}"}, "has other placeholders"),
        ({"a.{p}": "b.{p+1}"}, "needs a number, not 'weight'"),
        ({"a.{p+1}": "b.{p}"}, "with nothing added"),
        ({"a": {"b": 0.5}}, "whole numbers"),
        ({"a.{*}.{p}": "b.{*}.{p}"}, "in all names of one side, and in none of the other"),
        ({"a.{p}": ("b.{*}.{p}", "c.{p}")}, "in all names of one side"),
        ({"a.{p}": "b.{*}.{p}"}, "cannot be a stack of 0 experts"),
        ({"a": ("b.T", "c")}, "all names or none"),
    ],
)
def test_a_malformed_mapping_is_refused(mapping, message):
    with pytest.raises(ValueError, match=message):
        load_mapping(mapping).apply(named(["a.weight"]))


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
    rules = load_mapping(tmp_path / name)
    assert rules.apply(named(["x.qkv.w", "gate", "up", "new"])) == (
        [
            Match(("x.qkv.w",), ("x.q.w", "x.k.w"), (2, 1), groups=2),
            Match(("gate", "up"), ("both",)),
        ],
        [],
    )
    assert rules.leaves_out("old.weight")


def test_the_most_specific_rule_of_a_file_wins(tmp_path):
    (tmp_path / "m.json").write_text('{"layer{n}.{p}": "{n}.{p}", "layer1.{p}": "first.{p}"}')
    matches, _ = load_mapping(tmp_path / "m.json").apply(named(["layer1.w", "layer2.w"]))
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
        ("m.toml", b"files = 1", "takes only split, transposed, owners"),
        ("m.toml", b"files.split.a = -1", 'a needs an axis or "whole"'),
        ("m.toml", b"files.transposed.a.weight = true", "a name needs quotes"),
        ("m.json", b"[1]", "no table of rules"),
        ("m.json", b"[" * 100_000, "recursion"),
        ("m.json", b" " * (MAX_BYTES + 1), "more than 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, name, content, problem):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"^cannot use the mapping .*{name}: .*{problem}.*$"):
        load_mapping(tmp_path / name)
