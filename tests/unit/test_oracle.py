"""The referee against an oracle that we did not write: Transformers' own model classes."""

from dataclasses import replace

import numpy as np
import pytest
from autograd import grad

from sameloss.common.arrays import largest
from sameloss.common.data import Sampler
from sameloss.common.models import initial_weights
from sameloss.common.referee.bounds import Referee
from sameloss.common.referee.network import Network
from sameloss.common.spec.recipe import Data, Model, Recipe
from sameloss.common.state.distances import MULTIPLE

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from sameloss.torch_cases.backend import transformers_generate as generation  # noqa: E402
from sameloss.torch_cases.backend import transformers_models as counterparts  # noqa: E402

# The narrowest type that each class computes in, although its weights are float64. BLOOM takes
# its softmax and its slopes in fp32, and Qwen2 its norms and its rotary angles.
NARROWEST = {"gpt": np.float64, "bloom": np.float32, "qwen2": np.float32}
GPT, BLOOM, QWEN2 = (Model(family, dropout=0.0) for family in NARROWEST)
PLAIN, IRREGULAR, PACKED = Data(), Data(irregular=True), Data(uneven_labels=True, packed=True)

# BLOOM takes no positions, and derives its ALiBi from a mask that it takes to be padding.
CASES = {
    "gpt": (GPT, PLAIN),
    "gpt_irregular": (GPT, IRREGULAR),
    "gpt_packed": (GPT, PACKED),
    "gpt_3_heads": (replace(GPT, hidden=24, heads=3), PLAIN),
    "bloom": (BLOOM, PLAIN),
    "bloom_6_heads": (replace(BLOOM, hidden=36, heads=6), PLAIN),
    "bloom_11_heads": (replace(BLOOM, hidden=44, heads=11), PLAIN),
    "qwen2": (QWEN2, PLAIN),
    "qwen2_packed": (QWEN2, PACKED),
    "qwen2_grouped": (replace(QWEN2, hidden=48, heads=6, queries_per_key=3), PLAIN),
    "qwen2_one_key_head": (replace(QWEN2, queries_per_key=4), PLAIN),
    "qwen2_grouped_irregular": (replace(QWEN2, queries_per_key=2), IRREGULAR),
}


def weights_of(model):
    return {name: each.astype(np.float64) for name, each in initial_weights(model, 0).items()}


def batch_of(model, data):
    return Sampler(Recipe(model, data)).next_batch()


def by_referee(model, batch, precision):
    weights = weights_of(model)
    gradients = grad(lambda each: Network(model, each, precision).loss(batch))(weights)
    logits = Network(model, weights, precision).logits(batch)
    return {"logits": logits, **counterparts.to_theirs(model, gradients)}


def by_transformers(model, batch):
    network, extras = counterparts.counterpart(model, weights_of(model)), {}
    if batch.positions is not None:
        # Given no mask and no cache, Transformers finds packed documents from their positions.
        extras = {"position_ids": torch.tensor(batch.positions), "use_cache": False}
    if batch.mask is not None and batch.mask.ndim == 2:
        # In our data a hidden token still sees itself, which takes a mask of four dimensions.
        seen = np.tril(batch.mask[:, None, None, :] | np.eye(model.length, dtype=int))
        extras["attention_mask"] = torch.tensor(np.where(seen, 0.0, -np.inf))
    logits = network(torch.tensor(batch.tokens), **extras).logits
    labels = torch.tensor(batch.labels)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    gradients = {name: each.grad.numpy() for name, each in network.named_parameters()}
    return {"logits": logits.detach().numpy(), **gradients}


def outside_their_bounds(model, batch, theirs):
    """The bound is the suite's: a multiple of what fp32 rounding does to the referee itself.

    For a class that stays in float64, it shrinks by the ratio of the two epsilons.
    """
    exact, rounded = (by_referee(model, batch, precision) for precision in ("fp64", "fp32"))
    assert {name: x.shape for name, x in exact.items()} == {n: x.shape for n, x in theirs.items()}
    single, narrowest = (float(np.finfo(t).eps) for t in (np.float32, NARROWEST[model.family]))
    ratios = {}
    for name, value in exact.items():
        epsilons = max(largest(value - rounded[name]) / single, largest(value))
        ratios[name] = largest(value - theirs[name]) / (MULTIPLE * epsilons * narrowest)
    return {name: ratio for name, ratio in ratios.items() if not ratio <= 1}


@pytest.mark.parametrize("name", CASES)
def test_logits_and_gradients_agree(name):
    model, data = CASES[name]
    batch = batch_of(model, data)
    assert not outside_their_bounds(model, batch, by_transformers(model, batch))


@pytest.mark.parametrize(
    ("name", "constant", "wrong"),
    [
        ("gpt", "decoder.NORM_EPSILON", 1.0001e-5),
        ("bloom", "decoder.NORM_EPSILON", 1.1e-5),
        ("qwen2", "qwen2.ROTARY_BASE", 10_010.0),
    ],
)
def test_a_slightly_wrong_referee_is_noticed(name, constant, wrong, monkeypatch):
    model, data = CASES[name]
    batch = batch_of(model, data)
    theirs = by_transformers(model, batch)
    monkeypatch.setattr(f"sameloss.common.models.{constant}", wrong)
    assert outside_their_bounds(model, batch, theirs)


@pytest.mark.parametrize("name", ["gpt", "bloom", "qwen2_grouped"])
def test_weights_come_back_from_their_layout(name):
    model, _ = CASES[name]
    weights = initial_weights(model, 0)
    back = counterparts.to_ours(model, counterparts.to_theirs(model, weights))
    np.testing.assert_equal(back, weights)


@pytest.mark.parametrize("prompt", [0, 1])
def test_generate_gives_the_tokens_of_the_referee(prompt):
    """With the very weights and prompts of the cases that shard this GPT-2."""
    tokens = generation.tokens_of(generation.gpt2(generation.RECIPE.seed), prompt)
    assert tokens == Referee(generation.RECIPE).continuations(0, prompt)
