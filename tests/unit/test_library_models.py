"""What a library's model needs of sameloss without any framework: sizes, places and refusals."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sameloss import (
    Data,
    Evaluate,
    Layout,
    Load,
    Model,
    Optimizer,
    Phase,
    Recipe,
    Referee,
    Save,
    Train,
)
from sameloss.common.errors import UsageError
from sameloss.common.models.published import BY_TYPE
from sameloss.common.models.tiny_config import differences, tiny
from sameloss.common.state.places import Places, distinct
from sameloss.common.state.regions import covers, merge
from sameloss.suite.backend import backend_for
from sameloss.suite.cli import model_configs
from sameloss.suite.cli.reshard_model import conclusion
from sameloss.suite.launch.pool import PhaseRequest
from sameloss.suite.settings import Settings


def shrunk(config, defaults=None, aliases=None):
    return tiny(config, defaults or {}, aliases or {}, Model.from_config(config))


def test_only_the_sizes_of_llama_change_and_each_change_is_told():
    assert differences(BY_TYPE["llama"], shrunk(BY_TYPE["llama"])) == [
        "vocab_size 128256 to 64",
        "hidden_size 4096 to 64",
        "intermediate_size 14336 to 48",
        "num_hidden_layers 32 to 2",
        "num_attention_heads 32 to 4",
        "num_key_value_heads 8 to 2",
        "max_position_embeddings 131072 to 4096",
        "rope_scaling.original_max_position_embeddings 8192 to 256",
    ]


def test_a_window_still_hides_tokens_and_one_that_hid_none_does_not():
    assert shrunk(BY_TYPE["phi3"])["sliding_window"] == 8
    unused = shrunk(BY_TYPE["qwen2"])
    assert unused["sliding_window"] == unused["max_position_embeddings"] > 32


def test_a_kind_of_layer_that_only_the_defaults_have_is_kept():
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 4 + ["sliding_attention"] * 2
    config = shrunk(BY_TYPE["gemma3_text"], {"layer_types": kinds})
    assert config["layer_types"] == ["sliding_attention", "full_attention"]
    assert config["sliding_window_pattern"] == 2


def test_a_scaling_of_long_sequences_starts_within_the_sequence():
    factors = {"type": "longrope", "long_factor": [*range(48)], "short_factor": [1.0] * 48}
    config = shrunk(BY_TYPE["phi3"] | {"rope_scaling": factors, "max_position_embeddings": 131072})
    assert config["original_max_position_embeddings"] == 16
    assert config["max_position_embeddings"] == 16 * 32
    assert config["rope_scaling"]["long_factor"] == [0, 6, 12, 18, 24, 30, 36, 42]


def test_heads_keep_their_relations():
    assert shrunk(BY_TYPE["phi3"])["num_key_value_heads"] == 4
    for family in ("ernie4_5", "gemma3_text"):  # wider than the hidden state, and narrower
        config = shrunk(BY_TYPE[family])
        assert config["num_attention_heads"] * config["head_dim"] != config["hidden_size"]


def test_a_dense_first_layer_leaves_room_for_one_with_experts():
    config = BY_TYPE["qwen3_moe"] | {"first_k_dense_replace": 3}
    shallow = tiny(config, {}, {}, replace(Model.from_config(config), layers=1))
    assert (shallow["first_k_dense_replace"], shallow["num_hidden_layers"]) == (1, 2)


def test_a_head_size_that_means_the_turned_part_shrinks_with_that():
    config = shrunk(BY_TYPE["llama"] | {"head_dim": 64, "qk_rope_head_dim": 64})
    assert config["head_dim"] == config["qk_rope_head_dim"] == 8


def test_a_family_keeps_its_own_keys():
    aliases = {"hidden_size": "n_embd", "num_attention_heads": "n_head"}
    aliases |= {"num_hidden_layers": "n_layer"}
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "attn_pdrop": 0.1}
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "attn_pdrop": 0}
    assert shrunk(config, aliases=aliases) == config | sizes


def test_nothing_that_names_code_is_kept():
    code = {"auto_map": {"AutoModel": "x.Y"}, "attn_implementation": "a/b", "_name_or_path": "c"}
    config = shrunk(BY_TYPE["llama"] | code)
    assert config == shrunk(BY_TYPE["llama"])
    assert differences(BY_TYPE["llama"] | code, config)[-3:] == [f"{key} left out" for key in code]


@given(st.lists(st.sampled_from([-1.0, -0.5, 0.25, 1.0]), min_size=1, max_size=50))
def test_equal_values_move_apart_by_rounding_only(values):
    (moved,) = distinct({"a": np.array(values)}).values()
    assert len(set(moved)) == len(values)
    np.testing.assert_allclose(moved, values, rtol=1e-5)


@pytest.fixture
def checkpoint():
    random = np.random.RandomState(0)
    shapes = {"q": (8, 3), "k": (4, 3), "experts": (2, 3, 4), "norm": (3,)}
    return distinct({name: random.standard_normal(shape) for name, shape in shapes.items()})


def loaded_by(rank, tensors):
    """Q and K fused by key head and transposed; experts interleaved; a padded flat slice."""
    fused = np.concatenate([tensors["q"].reshape(4, 2, 3), tensors["k"][:, None]], 1)
    return {
        "qk": fused[rank::2].reshape(-1, 3).T,
        "stack": tensors["experts"][:, :, rank::2].transpose(2, 0, 1),
        "flat": np.append(tensors["norm"], np.float32(0))[2 * rank : 2 * rank + 2],
    }


def test_places_are_found_whatever_the_library_did_to_the_tensors(checkpoint):
    gradients = {name: values + 7 for name, values in checkpoint.items()}
    shards = []
    for rank in range(2):
        places = Places(checkpoint, loaded_by(rank, checkpoint))
        assert not places.strays
        for name, values in loaded_by(rank, gradients).items():
            shards += places.shards(name, values, str)
            assert (places.filled(name, np.zeros_like(values), gradients) == values).all()
    for name, values in gradients.items():
        own = [shard for shard in shards if shard.key == name]
        assert covers(shard.region for shard in own)
        assert (merge(own) == values).all()


def test_a_tensor_that_was_cast_or_not_loaded_has_no_place(checkpoint):
    rounded = checkpoint["q"].copy()
    rounded[0, 0] = rounded[0, 0].astype(np.float16)
    live = {"cast": rounded, "fresh": np.zeros(3), "empty": np.zeros(0), "k": checkpoint["k"]}
    assert Places(checkpoint, live).strays == {"cast", "fresh"}


LLAMA = Recipe(Model.from_config(BY_TYPE["llama"]))


def test_phases_share_a_referee_that_stays_on_the_cpu():
    first = Phase("2_1_1", LLAMA, [Train(1), Save()], framework="paddle")
    other = Phase("1_1_1", replace(LLAMA, data=Data(micro_batch=1)), [Train(1)], framework="torch")
    assert first.source == other.source
    assert (first.package, first.source.package) == ("paddleformers", "transformers")
    assert PhaseRequest(first, "gpu").source == PhaseRequest(first.source, "cpu")


@pytest.mark.parametrize(
    ("layout", "changes", "action", "reason"),
    [
        ("1_2_1", {}, Train(1), "no plan to train in a pipeline"),
        ("1_1_1_cp2", {}, Train(1), "Layout.cp=2"),
        ("1_1_1", {"precision": "bf16"}, Train(1), "Recipe.precision='bf16'"),
        ("1_1_1", {"data": Data(irregular=True)}, Train(1), "Data.irregular=True"),
        ("1_1_1", {"model": replace(LLAMA.model, dropout=0.1)}, Train(1), "Model.dropout=0.1"),
        ("1_1_1", {"optimizer": Optimizer(state_bits=8)}, Train(1), "Optimizer.state_bits=8"),
        ("1_1_1", {}, Evaluate(), "Evaluate()"),
        ("1_1_1", {}, Load(weights_only=True), "weights_only=True"),
    ],
)
def test_what_is_not_driven_is_refused_by_name(layout, changes, action, reason):
    phase = Phase(layout, replace(LLAMA, **changes), [action])
    assert reason in backend_for("torch").obstacle(phase, "cpu")


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (
            ["1_2_1", "2_2_1"],
            "arises in paddle:1_2_1. The model is right in paddle:1_1_1, paddle:2",
        ),
        (["2_2_1"], "arises in paddle:2_2_1."),
        (["1_1_1", "2_1_1", "1_2_1", "2_2_1"], "arises in paddle:1_1_1."),
        ([], "arises in saving or loading."),
    ],
)
def test_the_fault_arises_in_the_smallest_layout_that_has_it(wrong, said):
    def places(layouts):
        return dict.fromkeys(("paddle", Layout.parse(each)) for each in layouts)

    assert said in conclusion(places(["1_1_1", "2_1_1", "1_2_1", "2_2_1"]), places(wrong))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_read_from_a_file_or_its_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(BY_TYPE["llama"]), encoding)
    for name in (tmp_path, tmp_path / "config.json"):
        assert model_configs.read(str(name), Settings()) == BY_TYPE["llama"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "cannot read"),
        ("{", "is not JSON"),
        ("[]", "one JSON object"),
        (" " * 2**21, "over 1 MiB"),
        ("{}", 'needs a "model_type"'),
        ('{"model_type": "../x"}', 'needs a "model_type"'),
        ('{"model_type": "llama", "num_hidden_layers": 1e9}', "from 1 to 10,000"),
    ],
    ids=range(7),
)
def test_a_bad_configuration_gets_one_line(command, tmp_path, text, reason):
    if text:
        (tmp_path / "config.json").write_text(text)
    status, _, error = command("reshard", "torch:1_1_1", "torch:2_1_1", "--model", tmp_path)
    assert (status, len(error.splitlines())) == (2, 1)
    assert reason in error


def test_the_plain_referee_refuses_a_librarys_model():
    with pytest.raises(UsageError, match="only a scenario"):
        Referee(LLAMA)
