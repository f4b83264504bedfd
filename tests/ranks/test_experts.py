"""The mixture of experts: its referee against Transformers, and what it makes of near ties."""

from dataclasses import replace

import numpy as np
import pytest
from autograd import grad

from sameloss import Close, Phase, Scenario, Train
from sameloss.common.arrays import largest
from sameloss.common.data import Sampler
from sameloss.common.models import initial_weights, moe
from sameloss.common.models.decoder import NORM_EPSILON
from sameloss.common.models.routing import Routing
from sameloss.common.recording.history import Pass
from sameloss.common.referee.bounds import Referee
from sameloss.common.referee.network import Network, NetworkTraining
from sameloss.common.referee.routes import Routes
from sameloss.common.spec.scenario import Case
from sameloss.common.state.distances import MULTIPLE
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.judge.mismatches import NEAR_TIES
from sameloss.suite.run.catalogue import select
from sameloss.suite.scenarios.moe import REFEREED
from sameloss.suite.scenarios.patterns import BEFORE

MODEL, BATCH = REFEREED.model, Sampler(REFEREED).next_batch()
SHARED = ("gate", "up", "down")
TIED = REFEREED.with_model(router="tied")


def as_ernie(weights):
    """Our tensors under the names of Transformers' ERNIE 4.5, whose rotary pairs are adjacent."""
    size = MODEL.head_size
    pairs = np.arange(size).reshape(2, -1).T.ravel()
    found = {
        "model.embed_tokens.weight": weights["embed.weight"],
        "model.norm.weight": weights["final_norm.weight"],
    }
    for number in range(MODEL.layers):
        prefix = f"blocks.{number}."
        own = {name.removeprefix(prefix): weights[name] for name in weights if prefix in name}
        layer = {
            "input_layernorm.weight": own["attention_norm.weight"],
            "post_attention_layernorm.weight": own["mlp_norm.weight"],
            "self_attn.o_proj.weight": own["out.weight"],
            "mlp.gate.weight": own["moe.router"],
            "mlp.experts.down_proj": own["moe.experts.down"],
            "mlp.experts.gate_up_proj": np.concatenate(
                [own["moe.experts.gate"], own["moe.experts.up"]], 1
            ),
            **{f"mlp.shared_experts.{n}_proj.weight": own[f"{n}.weight"] for n in SHARED},
        }
        for kind in ("weight", "bias"):
            fused = own[f"qkv.{kind}"]
            by_head = fused.reshape(MODEL.key_heads, -1, size, *fused.shape[1:])
            for letter, part in zip("qkv", np.split(by_head, [-2, -1], 1), strict=True):
                part = part if letter == "v" else part[:, :, pairs]
                layer[f"self_attn.{letter}_proj.{kind}"] = part.reshape(-1, *fused.shape[1:])
        found |= {f"model.layers.{number}.{name}": values for name, values in layer.items()}
    return found


def start(balanced):
    weights = {name: each.astype(np.float64) for name, each in initial_weights(MODEL, 0).items()}
    return {name: each * (balanced or "balance" not in name) for name, each in weights.items()}


def by_referee(weights, precision, auxiliary):
    def loss(each):
        routing = Routing()
        return Network(MODEL, each, precision, routing).loss(BATCH) + (
            auxiliary * routing.auxiliary_loss
        )

    logits = Network(MODEL, weights, precision).logits(BATCH)
    return {"logits": logits, **as_ernie(grad(loss)(weights))}


def by_transformers(weights, auxiliary):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import load_balancing_loss_func

    config = transformers.Ernie4_5_MoeConfig(
        vocab_size=MODEL.vocabulary,
        hidden_size=MODEL.hidden,
        num_hidden_layers=MODEL.layers,
        num_attention_heads=MODEL.heads,
        num_key_value_heads=MODEL.key_heads,
        moe_num_experts=MODEL.experts,
        moe_k=2,
        moe_intermediate_size=MODEL.hidden // 2,
        moe_num_shared_experts=8,
        moe_layer_start_index=0,
        use_bias=True,
        rms_norm_eps=NORM_EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},
        tie_word_embeddings=True,
        pad_token_id=None,
    )
    network = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    tensors = as_ernie(weights)
    for number in range(MODEL.layers):
        name = f"model.layers.{number}.mlp.gate.moe_statics.e_score_correction_bias"
        tensors[name] = weights[f"blocks.{number}.moe.balance"][None]
    with torch.no_grad():
        for name, parameter in network.double().named_parameters():
            # It has a bias on every linear layer or on none, so those that we lack are zeros.
            is_extra = name not in tensors and name.endswith(".bias")
            parameter.copy_(torch.tensor(0.0 if is_extra else tensors[name]))
    outputs = network.model(torch.tensor(BATCH.tokens), output_router_logits=True)
    logits = network.lm_head(outputs.last_hidden_state)
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.tensor(BATCH.labels).ravel()
    )
    for layer in outputs.router_logits if auxiliary else ():
        for sequence in layer.split(MODEL.length):
            own = load_balancing_loss_func((sequence,), MODEL.experts, 2)
            loss = loss + 0.01 * own / len(BATCH.tokens)
    loss.backward()
    gradients = {n: p.grad.numpy() for n, p in network.named_parameters() if p.grad is not None}
    return {"logits": logits.detach().numpy(), **gradients}


def outside_their_bounds(weights, auxiliary, theirs):
    """Transformers takes the norms and the router in fp32, so the bound is the suite's for fp32."""
    exact, rounded = (by_referee(weights, each, auxiliary) for each in ("fp64", "fp32"))
    epsilon = np.finfo(np.float32).eps
    return [
        name
        for name, value in exact.items()
        if not largest(value - theirs[name])
        <= MULTIPLE * max(largest(value - rounded[name]), epsilon * largest(value))
    ]


# Transformers' auxiliary loss routes without the balancing bias, so each is pinned by itself.
@pytest.mark.parametrize("auxiliary", [False, True], ids=["balancing_bias", "auxiliary_loss"])
def test_logits_and_gradients_agree_with_ernie(auxiliary):
    weights = start(balanced=not auxiliary)
    assert not outside_their_bounds(weights, auxiliary, by_transformers(weights, auxiliary))


def test_a_slightly_wrong_referee_is_noticed(monkeypatch):
    weights = start(balanced=False)
    assert outside_their_bounds(weights, False, by_transformers(start(balanced=True), False))
    monkeypatch.setattr(moe, "AUXILIARY_WEIGHT", 0.0101)
    assert outside_their_bounds(weights, True, by_transformers(weights, True))


def test_the_bias_falls_for_a_busy_expert_and_rises_for_an_idle_one():
    assert (moe.balance_step(MODEL, np.array([9, 4, 3, 0])) * 64).tolist() == [-1, 0, 1, 1]


@pytest.mark.parametrize("seed", range(10))
def test_the_idle_expert_gets_its_first_token_after_the_save(seed):
    referee = Referee(replace(REFEREED.with_model(router="idle"), seed=seed))
    key = "gradient/blocks.1.moe.experts.up"
    busy = [referee.truth(step).gradients[key].value[-1].any() for step in range(1, 6)]
    assert not any(busy[:BEFORE])
    assert any(busy[BEFORE:])


def with_one_token_rerouted(recipe, tied):
    """A referee that is told that one token of the last block took its third expert."""
    routing = NetworkTraining(recipe, "fp64").step({}).routing
    scores, routes = routing.scores["blocks.1"], {k: v.copy() for k, v in routing.routes.items()}
    ranked = np.sort(scores, -1)
    margins = ranked[..., -2] - ranked[..., -3]
    token = np.unravel_index(margins.argmin() if tied else margins.argmax(), margins.shape)
    routes["blocks.1"][token] = np.sort(np.argsort(-scores[token])[[0, 2]])
    return Referee(recipe, Routes({Pass(1): routes}))


def test_either_side_of_a_near_tie_is_right_and_the_bounds_stay_tight():
    own, other = Referee(TIED).truth(1), with_one_token_rerouted(TIED, tied=True).truth(1)
    assert (other.misrouted, other.near_ties) == (None, 1)
    # Without following the tie, this would be a false alarm.
    assert abs(own.loss.value - other.loss.value) > 10 * own.loss.bound
    usual = Referee(REFEREED).truth(1)
    for truth in (own, other):
        assert truth.loss.bound < 2 * usual.loss.bound
        assert truth.gradient_norm.bound < 2 * usual.gradient_norm.bound


def test_a_route_that_no_rounding_explains_is_named():
    assert "in blocks.1, token" in with_one_token_rerouted(TIED, tied=False).truth(1).misrouted


def test_a_token_cannot_go_to_one_expert_twice():
    routes = NetworkTraining(REFEREED, "fp64").step({}).routing.routes
    routes["blocks.0"][0, 0, 1] = routes["blocks.0"][0, 0, 0]
    assert Referee(REFEREED, Routes({Pass(1): routes})).truth(1).misrouted


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_case_of_near_ties_really_meets_some(runner, framework):
    (case,) = select(["*TestMoe.test_near_ties"], framework=framework)
    result = runner.result(case)
    assert (result.status, NEAR_TIES in result.notes) == ("pass", True)


@pytest.mark.slow
def test_runs_that_route_differently_are_each_held_to_the_referee(runner):
    """The frameworks break these ties differently. A fault in either run must still show."""
    torch, paddle = (Phase("1_1_1", TIED, [Train(2)], framework=name) for name in FRAMEWORKS)
    case = Case("ties", Scenario("ties", [Close(paddle, torch)]))
    result = runner.result(case)
    assert result.status == "pass"
    assert any("route a token differently" in note for note in result.notes)
    faulty = runner.result(replace(case, plant="in_ranks:misroute_in_torch"))
    assert "goes to the experts" in faulty.message
