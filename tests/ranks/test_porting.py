"""`save_portable` and `load_portable`, with each framework in a process that lacks the other."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from ports.comparison import COUNT, LAST, SAVE_AT, Original, tensors_in
from ports.remote import EXAMPLES, process_of
from safetensors.numpy import load_file

import sameloss
from sameloss.common.checkpoint import manifest, portable_model, store

RELEASED = Path(__file__).parents[1] / "released"
OPTIMIZERS = ["sgd", "momentum", "nesterov", "adam", "multi_tensor", "amsgrad", "adamw", "groups"]


@pytest.fixture(scope="module")
def sides(plain_environment):
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")  # on tiny tensors, threads only wait
            started = {name: stack.enter_context(process_of(name)) for name in ("torch", "paddle")}
        yield started


@pytest.fixture(params=["torch", "paddle"])
def origin(request):
    return request.param


@pytest.fixture
def here(sides, origin):
    return sides[origin]


@pytest.fixture
def there(sides, origin):
    return sides["paddle" if origin == "torch" else "torch"]


def stepped(run, steps=2):
    for _ in range(steps):
        run.fill()
    return run


def problems(call, *arguments, **keywords):
    with pytest.raises(ValueError, match=r":\n") as caught:
        call(*arguments, **keywords)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_frameworks_own_encoder_goes_on_and_each_fault_shows(here, there, tmp_path):
    original = Original(lambda: here.example("encoder"), tmp_path)
    shares = original.shares(original.hand_to(there.example("encoder")))
    assert shares.keys() == {"losses", "parameters", "exp_avg", "exp_avg_sq", "step"}
    assert max(shares.values()) <= 1, shares
    for fault in ("forget_moments", "forget_steps", "transpose_squares"):
        shares = original.shares(original.hand_to(there.example("encoder"), fault))
        assert shares["losses"] > 100, fault


@pytest.mark.slow_except("torch-adamw", "paddle-adamw", "torch-momentum", "paddle-momentum")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_kind_of_layer_goes_on_with_each_optimizer(
    sides, origin, here, there, optimizer, tmp_path
):
    original = Original(lambda: here.zoo(optimizer), tmp_path)
    found = original.hand_to(there.zoo(optimizer, seed=1))
    assert original.shares(found)["running_var"] > 1  # the frameworks differ there
    sizes = sides["torch"].zoo().batch_norm_sizes()
    shares = original.shares(original.with_own_variance(found, sizes, origin))
    assert max(shares.values()) <= 1, shares
    # Paddle hands the count on as it came, and Torch counts from where its own layer stood.
    assert found[COUNT]["batch_norm"] == (SAVE_AT if origin == "torch" else LAST - SAVE_AT)


def go_and_return(first, there, back, folder):
    first.save(folder / "out")
    there.load(folder / "out")
    there.save(folder / "back")
    back.load(folder / "back")
    assert back.bits() != {}
    assert sorted(back.bits().values()) == sorted(first.bits().values())


@pytest.mark.parametrize("optimizer", ["momentum", "amsgrad", "groups"])
def test_there_and_back_returns_every_bit(here, there, optimizer, tmp_path):
    first, back = here.zoo(optimizer), here.zoo(optimizer, seed=2)
    first.train(1, 3)
    go_and_return(first, there.zoo(optimizer, seed=1), back, tmp_path)
    assert back.train(4, 5) == first.train(4, 5)


def converted(run, folder, command, *options, **how):
    run.save_natively(folder / "native", **how)
    status, _, error = command("convert", folder / "native", folder / "converted", *options)
    assert status == 0, error
    return folder / "converted"


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "amsgrad"])
def test_converted_files_load_as_a_live_save_does(sides, here, optimizer, command, tmp_path):
    run = stepped(here.zoo(optimizer))
    run.save(tmp_path / "live")
    mapping = tmp_path / "mapping.toml"
    mapping.write_text("files.transposed.raw = false")  # a bare square matrix
    folder = converted(run, tmp_path, command, "--mapping", mapping)
    for side in sides.values():
        right, loaded = side.zoo(optimizer, seed=1), side.zoo(optimizer, seed=2)
        right.load(tmp_path / "live")
        loaded.load(folder)
        assert list(loaded.bits().values()) == list(right.bits().values())


SQUARES = {"a": (3, 3), "b": (3, 3), "c": (2, 3)}


def test_numbered_state_goes_by_the_loading_optimizer(sides, command, tmp_path):
    torch, paddle = sides.values()
    run = stepped(torch.linears(SQUARES, "reversed"))
    run.save(tmp_path / "live")
    folder = converted(run, tmp_path, command)
    right, loaded = (paddle.linears(SQUARES, "reversed") for _ in range(2))
    right.load(tmp_path / "live")
    loaded.load(folder)
    assert sorted(loaded.bits().values()) == sorted(right.bits().values())
    (problem,) = problems(paddle.linears(SQUARES).load, folder)
    assert "does not show whose they are" in problem


def test_numbered_state_is_refused_if_the_layers_have_another_order(sides, command, tmp_path):
    folder = converted(stepped(sides["torch"].linears(SQUARES)), tmp_path, command)
    swapped = sides["paddle"].linears({name: SQUARES[name] for name in "bac"})
    assert "does not show whose they are" in problems(swapped.load, folder)[0]


def test_numbered_state_beside_safetensors_stays_in_its_framework(sides, command, tmp_path):
    stepped(sides["torch"].linears(SQUARES)).save_natively(tmp_path / "native", as_safetensors=True)
    folder = tmp_path / "out"
    assert command("convert", tmp_path / "native", folder)[0] == 0
    sides["torch"].linears(SQUARES).load(folder)
    assert (
        "does not show whose they are" in problems(sides["paddle"].linears(SQUARES).load, folder)[0]
    )


def test_the_loading_model_says_which_way_a_matrix_lies(sides, command, tmp_path):
    torch, paddle = sides.values()
    run, loaded = paddle.linears(SQUARES), torch.linears(SQUARES)
    loaded.load(converted(run, tmp_path, command, names=False), weights_only=True)
    inputs = np.eye(3, dtype="float32")
    for name in SQUARES:
        np.testing.assert_array_equal(loaded.apply(name, inputs), run.apply(name, inputs))
    error = command("convert", tmp_path / "native", tmp_path / "b", "--to", "safetensors")[2]
    assert "do not say which way to read a.weight, b.weight and 1 more" in error


def test_what_the_loading_model_does_not_settle_is_refused(sides, command, tmp_path):
    torch, paddle = sides.values()
    folder = converted(stepped(paddle.zoo("amsgrad")), tmp_path, command)
    found = problems(torch.zoo("adam").load, folder)
    assert found[0].startswith("neither the files nor this model show which way to read raw.")
    assert found[1].startswith("the saved optimizer had other betas than (0.9, 0.999)")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_types_return_with_every_bit(sides, dtype, tmp_path):
    torch, paddle = sides.values()
    first = stepped(torch.zoo(dtype=dtype))
    go_and_return(first, paddle.zoo(dtype=dtype), torch.zoo(dtype=dtype, seed=1), tmp_path)
    out, back = (tensors_in(tmp_path / name)["parameters"] for name in ("out", "back"))
    assert out["square.weight"].dtype == back["square.weight"].dtype


def test_a_load_also_clears_state_that_the_saved_optimizer_did_not_have(here, there, tmp_path):
    fresh, used = there.zoo(), stepped(here.zoo(seed=1))
    fresh.save(tmp_path / "fresh")
    used.load(tmp_path / "fresh")
    (unused := here.zoo(seed=2)).load(tmp_path / "fresh")
    assert used.train(1, 3) == unused.train(1, 3)


@pytest.mark.slow
def test_on_a_device_with_master_weights(stand_in, tmp_path):
    stand_in("testdevice", OMP_NUM_THREADS="1")
    with process_of("torch") as torch, process_of("paddle") as paddle:
        first, back = (torch.zoo(device="testdevice", seed=seed) for seed in (0, 1))
        there = paddle.zoo(device="testdevice:0")
        go_and_return(stepped(first), there, back, tmp_path)
        assert there.devices() == back.devices() == {"testdevice"}
        stepped(there), stepped(back)

        for dtype in ("bfloat16", "float16"):  # Paddle steps on those only on a device
            first, back = (paddle.zoo("master", dtype, "testdevice:0", seed) for seed in (0, 1))
            go_and_return(stepped(first), torch.zoo(device="testdevice"), back, tmp_path)
            assert any(name.endswith(".master") for name in back.bits())
            assert "would lose bits" in problems(torch.zoo(dtype=dtype).load, tmp_path / "out")[0]


def test_a_step_count_that_paddle_forgets_still_returns(sides, tmp_path):
    first, there, back = (
        sides[name].linears({"a": (1, 1)}, "forgetful") for name in ("torch", "paddle", "torch")
    )
    go_and_return(stepped(first, 200), there, back, tmp_path)
    # Paddle's own run can tell only that 0.5 ** (steps + 1) has passed fp32's least, 2 ** -149.
    stepped(sides["paddle"].linears({"a": (1, 1)}, "forgetful"), 200).save(tmp_path / "own")
    assert tensors_in(tmp_path / "own")["step"]["a.weight"] == 149


def test_state_that_paddle_has_only_put_aside_is_saved_and_replaced(sides, command, tmp_path):
    run, other = (stepped(sides["paddle"].zoo(seed=seed), seed) for seed in (2, 3))
    run.save(tmp_path / "before")
    run.reload()
    run.save(tmp_path / "after")
    assert command("diff", tmp_path / "before", tmp_path / "after")[0] == 0
    other.save(tmp_path / "other")
    run.load(tmp_path / "other")
    assert run.train(1, 2) == other.train(1, 2)


def test_wrappers_add_nothing_to_the_names(sides, tmp_path):
    (run := sides["torch"].zoo()).save(tmp_path / "plain")
    run.wrap()
    run.save(tmp_path / "wrapped")
    assert [*files(tmp_path / "plain").values()] == [*files(tmp_path / "wrapped").values()]


def test_the_square_linear_layer_of_gpt2_goes_by_its_type(sides, tmp_path):
    inputs = np.eye(4, dtype="float32")
    (conv := sides["torch"].gpt2_linear()).save(tmp_path / "a", mapping={"a.bias": None})
    for side in sides.values():
        (plain := side.linears({"a": (4, 4)})).load(tmp_path / "a", weights_only=True)
        assert (plain.apply("a", inputs) == conv.apply("a", inputs)).all()


def test_a_fused_linear_layer_goes_by_its_own_setting(sides, tmp_path):
    sides["paddle"].fused_linears().save(tmp_path / "a")
    stored = tensors_in(tmp_path / "a")["parameters"]
    assert stored["a.weight"].T.tolist() == stored["b.weight"].tolist() == [[1, 2], [3, 4]]


def test_projections_of_unequal_sizes_are_split_and_joined_with_their_state(here, there, tmp_path):
    apart = {"q": (4, 4), "k": (2, 4), "v": (2, 4)}
    split, join = (
        {"qkv.{p}": {"q.{p}": 2, "k.{p}": 1, "v.{p}": 1}},
        {("q.{p}", "k.{p}", "v.{p}"): "qkv.{p}"},
    )
    first, back = stepped(here.linears({"qkv": (8, 4)})), here.linears({"qkv": (8, 4)})
    first.save(tmp_path / "whole")
    first.save(tmp_path / "split", mapping=split)
    (middle := there.linears(apart)).load(tmp_path / "split")
    inputs = np.eye(4, dtype="float32")
    outputs = np.hstack([middle.apply(name, inputs) for name in apart])
    assert (outputs == first.apply("qkv", inputs)).all()

    middle.save(tmp_path / "joined", mapping=join)
    assert files(tmp_path / "joined")[tmp_path / "joined/optimizer.safetensors"] == (
        (tmp_path / "whole/optimizer.safetensors").read_bytes()
    )
    back.load(tmp_path / "split", mapping=split)
    assert sorted(back.bits().values()) == sorted(first.bits().values())


def test_a_mapping_transposes_and_leaves_out(here, there, tmp_path):
    here.linears({"a": (2, 3), "old": (1, 1)}).save(tmp_path / "a")
    mapping = {"b.weight": "a.weight.T", "new.{p}": None, None: "old.{p}"}
    (run := there.linears({"b": (3, 2), "new": (1, 1)})).load(tmp_path / "a", mapping=mapping)
    stored = tensors_in(tmp_path / "a")["parameters"]["a.weight"]
    assert (run.apply("b", np.eye(2, dtype="float32")) == stored).all()


def test_all_that_does_not_fit_is_listed_and_nothing_changes(here, there, tmp_path):
    same = dict.fromkeys(["fits", "t1", "t2", "u1", "u2", "frozen", "idle"], (2, 2))
    saved = here.linears(
        same | {"wide": (2, 3), "old": (1, 1)}, tied=("t1", "t2"), frozen=("frozen",)
    )
    stepped(saved).save(tmp_path / "a")
    run = there.linears(
        same | {"wide": (3, 2), "new": (1, 1)}, tied=("u1", "u2"), omitted=("idle",)
    )
    before = stepped(run).bits()
    assert problems(run.load, tmp_path / "a", mapping={"tpyo.{p}": "old.{p}"}) == [
        "the rule for tpyo.{p} applies to no tensor",
        "stored tied, but apart in the model: t1.weight, t2.weight",
        "tied in the model, but stored apart: u1.weight, u2.weight",
        "missing: the optimizer's state of frozen.weight, which was not being trained",
        "left over: the state of idle.weight, which the optimizer lacks",
        "another shape: wide.weight is [2, 3], but wide.weight needs [3, 2]",
        "missing: new.weight",
        "left over: old.weight [1, 1]",
    ]
    assert run.bits() == before


@pytest.mark.parametrize(
    ("saved", "own", "problem"),
    [
        ("adam", {"optimizer": "adamw"}, "the optimizer is AdamW, but the state is of Adam"),
        ("sgd", {"optimizer": "momentum"}, "is SGD with momentum, but the state is of SGD"),
        (None, {}, "the optimizer is Adam, but the state is of no optimizer"),
        ("adam", {"optimizer": "amsgrad"}, "missing: max_exp_avg_sq of a.weight"),
        ("amsgrad", {}, "left over: max_exp_avg_sq of a.weight"),
        ("adam", {"dtype": "bfloat16"}, "a.weight is float32, and bfloat16 would lose bits of it"),
    ],
)
def test_other_state_is_refused(here, there, saved, own, problem, tmp_path):
    stepped(here.linears({"a": (2, 2)}, saved or "adam")).save(tmp_path / "a", saved is None)
    (found,) = problems(there.linears({"a": (2, 2)}, **own).load, tmp_path / "a")
    assert found.endswith(problem)


@pytest.mark.parametrize(
    ("mapping", "problem"),
    [
        ({"{n}.weight": "one"}, "3 tensors are mapped to one"),
        ({"a.weight": ("x", "y", "z")}, "do not divide as 1:1:1"),
        ({("a.weight", "c.weight"): "x"}, "the rows of [2, 2] + [2, 3] do not join"),
        ({("a.weight", "d.weight"): "x"}, "d.weight is to be joined into x, but the model lacks"),
        ({("a.weight", "b.weight"): "x"}, "they were not trained alike"),
    ],
)
def test_a_mapping_that_cannot_hold_saves_nothing(here, mapping, problem, tmp_path):
    run = stepped(here.linears({"a": (2, 2), "b": (2, 2), "c": (2, 3)}, frozen=("b",)))
    (found,) = problems(run.save, tmp_path / "a", mapping=mapping)
    assert problem in found
    assert not list(tmp_path.iterdir())


def test_extra_state_is_refused_unless_the_mapping_leaves_it_out(sides, tmp_path):
    run, mapping = sides["torch"].with_extra_state(), {"a._extra_state": None}
    (found,) = problems(run.save, tmp_path / "a")
    assert found.startswith("a._extra_state comes from get_extra_state")
    assert found.endswith(f"mapping={json.dumps(mapping).replace('null', 'None')}")
    run.save(tmp_path / "a", mapping=mapping)
    assert problems(run.load, tmp_path / "a") == [found]
    run.load(tmp_path / "a", mapping=mapping)


def test_what_is_not_supported_is_refused(here, tmp_path):
    for what, message in {
        "empty": "weight has no values yet",
        "foreign": "the model lacks 2 of the optimizer's 2 parameters",
        "sharded model": "is sharded by (FSDP1|auto-parallel), which a hand-over does not carry",
        "sharded optimizer": "Optimizer is sharded",
    }.items():
        with pytest.raises(ValueError, match=message):
            here.unsupported(what, tmp_path / "a")
    with pytest.raises(ValueError, match=r"must be SGD, .*, not .*RMS[pP]rop"):
        here.linears({"a": (1, 1)}, "rmsprop").save(tmp_path / "a")
    with pytest.raises(ValueError, match="a Torch module or a Paddle layer, not dict"):
        sameloss.save_portable(tmp_path / "a", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "parameters.safetensors", None])
@pytest.mark.parametrize("over_ours", [False, True])
def test_a_save_replaces_no_file_of_someone_else(sides, name, over_ours, tmp_path):
    run, folder = sides["torch"].linears({"a": (1, 1)}), tmp_path / "a"
    if name:
        run.save(folder) if over_ours else folder.mkdir()
        (folder / name).write_text("mine")
    elif over_ours:
        shutil.copytree(RELEASED / "portable-1", folder)  # ours, but of the suite's trainers
    else:
        folder.write_text("mine")
    before = files(tmp_path)
    with pytest.raises(ValueError, match=r"did not write|is not replaced"):
        run.save(folder)
    assert files(tmp_path) == before
    assert list(tmp_path.iterdir()) == [folder]


def test_a_save_that_fails_or_is_killed_leaves_the_one_before(sides, tmp_path):
    run, folder = stepped(sides["torch"].linears({"a": (64, 64)})), tmp_path / "a"
    run.save(folder)
    before, bits = files(tmp_path), run.bits()
    with pytest.raises(OSError, match="too large"):
        stepped(run).save_within(folder, 20_000)  # the weights fit, and the moments do not
    assert files(tmp_path) == before

    shutil.copytree(folder, store.aside(folder))
    folder.rename(store.displaced(folder))  # as after a kill between the two renames
    run.load(folder)
    assert run.bits() == bits
    stepped(run, 1).save(folder)
    assert list(tmp_path.iterdir()) == [folder]
    assert tensors_in(folder)["step"]["a.weight"] == 3


def test_a_damaged_or_newer_or_other_folder_is_refused(sides, command, tmp_path):
    run, folder = sides["paddle"].zoo(), tmp_path / "a"
    before = run.bits()

    def refused(path, message):
        with pytest.raises(ValueError, match=message):
            run.load(path)
        assert run.bits() == before

    refused(folder, "a is missing")
    refused(RELEASED / "portable-1", "was not written by save_portable")
    shutil.copytree(RELEASED / "portable-model-1", folder)
    assert command("convert", folder, tmp_path / "b")[0] == 0
    assert command("diff", folder, tmp_path / "b")[0] == 0
    raw = bytearray((path := folder / "optimizer.safetensors").read_bytes())
    raw[-20] ^= 1
    path.write_bytes(raw)
    refused(folder, "optimizer.safetensors fails its checksum")
    assert command("inspect", folder)[0] == 2
    content = json.loads((path := folder / manifest.NAME).read_text())
    path.write_text(json.dumps(content | {"tied": {}}))
    refused(folder, "fails its own checksum")
    path.write_text(json.dumps(content | {"format": portable_model.FORMAT + 1}))
    refused(folder, "reads only up to 2")


def test_inspect_and_diff_read_it(here, there, command, tmp_path):
    first, other = here.example("encoder"), there.example("encoder")
    first.train(1, 2)
    first.save(tmp_path / "step-2")
    other.load(tmp_path / "step-2")
    other.save(tmp_path / "copy")
    assert command("diff", tmp_path / "step-2", tmp_path / "copy")[0] == 0
    other.transpose_squares()
    other.save(tmp_path / "copy")
    status, out, _ = command("diff", tmp_path / "step-2", tmp_path / "copy")
    assert status == 1
    assert "parameters/encoder.layers.0.self_attn.out_proj.weight" in out

    status, out, _ = command("inspect", tmp_path / "step-2")
    assert status == 0
    for text in ("portable model", "Step 2,", "Parameters: 5,504", "State: weights, optimizer."):
        assert text in out
    assert "match their checksums" in out
    assert "2 checkpoints, of which 2 whole" in command("inspect", tmp_path)[1]
    stored = load_file(tmp_path / "step-2/parameters.safetensors")
    assert stored["parameters/encoder.layers.0.linear1.weight"].shape == (32, 16)


def test_format_1_still_loads_and_goes_on(here):
    (run := here.zoo(seed=1)).load(RELEASED / "portable-model-1")
    # The losses of the Torch run that saved it. A lost moment moves the last by 1e-2 or more.
    assert run.train(4, 6) == pytest.approx([9.706822, 9.209029, 9.344426], abs=1e-4)


def test_a_converted_model_of_format_2_still_loads(here, tmp_path):
    """Torch made one step on gradients that count up, from 10 in `b`. Its state has numbers."""
    run = here.linears(SQUARES)
    run.load(RELEASED / "portable-model-2-converted")
    run.save(tmp_path / "again")
    moment = tensors_in(tmp_path / "again")["exp_avg"]["b.weight"]
    np.testing.assert_allclose(moment, 0.1 * np.arange(10, 19).reshape(3, 3), 1e-6)


def test_the_example_of_the_manual_runs(python, tmp_path):
    done = python(EXAMPLES / "paddle_encoder.py", "--last", 2, "--save", tmp_path / "a")
    assert done.stdout.splitlines()[-1].startswith("step 2: loss 3."), done.stderr
    assert tensors_in(tmp_path / "a")["step"]["encoder.layers.0.self_attn.in_proj_bias"] == 2
