"""Uneven labels and packed documents: the data, and the mistakes that a failure names."""

from dataclasses import replace

import numpy as np
import pytest

from sameloss import Data, Layout, Load, MatchesReferee, Phase, Recipe, Save, Scenario, Train
from sameloss.common.data import IGNORED, Batch, Sampler
from sameloss.common.errors import UsageError
from sameloss.common.recording.history import History, Loading, Step
from sameloss.common.referee.network import Network, NetworkTraining, token_losses
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.judge.checks import judge
from sameloss.suite.scenarios import tokens
from sameloss.suite.scenarios.patterns import AFTER, BEFORE
from sameloss.suite.scenarios.tokens import PACKED

SPLITS = {
    (phase.layout, phase.recipe)
    for framework in FRAMEWORKS
    for scenario in (*tokens.scenarios(backend_for(framework)), *tokens.ACROSS)
    for phase in scenario.phases
}


def label_counts(batch, layout, recipe):
    """The labels of each part, as [replica, micro-batch, CP rank]."""
    count = recipe.data.micro_batches(layout.dp)
    replicas = [batch.share(rank, layout.dp) for rank in range(layout.dp)]
    labels = np.array([[each.share(n, count).labels for n in range(count)] for each in replicas])
    columns = layout.positions_by_cp_rank(recipe.model.length)
    return (labels[..., columns] != IGNORED).sum((2, 4))


@pytest.mark.parametrize("seed", range(20))
def test_after_the_save_of_each_case_a_part_on_each_axis_has_no_labels(seed):
    for layout, recipe in SPLITS:
        sampler = Sampler(replace(recipe, seed=seed))
        sampler.seek(BEFORE * recipe.data.batch)
        counts = np.array(
            [label_counts(sampler.next_batch(), layout, recipe) for _ in range(AFTER)]
        )
        by_replica, by_cp_rank = counts.sum((2, 3)), counts.sum((1, 2))
        assert (by_replica == 0).any() == (layout.dp > 1)
        assert (by_cp_rank == 0).any() == (layout.cp > 1)
        assert ((counts.sum(3) == 0) & (by_replica > 0)[..., None]).any()


def test_the_first_and_the_last_replica_each_have_a_turn_without_labels():
    sampler = Sampler(PACKED)
    steps = [label_counts(sampler.next_batch(), Layout(dp=2), PACKED) for _ in range(5)]
    empty = [np.flatnonzero(each.sum((1, 2)) == 0).tolist() for each in steps]
    assert empty == [[], [0], [], [], [1]]


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_no_batch_is_left_without_labels(batch, length):
    data = Data(7, batch, uneven_labels=True, packed=True)
    sampler = Sampler(Recipe(data=data).with_model(length=length))
    assert all((sampler.next_batch().labels != IGNORED).any() for _ in range(12))


def test_a_step_leaves_the_samples_as_they_were():
    sampler = Sampler(PACKED)
    for _ in range(3):
        sampler.next_batch()
    np.testing.assert_equal(vars(sampler.training), vars(Sampler(PACKED).training))


@pytest.mark.parametrize("family", ["gpt", "bloom", "qwen2"])
def test_a_packed_document_has_the_logits_that_it_has_alone(family):
    recipe = PACKED.with_model(family=family)
    network = Network(recipe.model, NetworkTraining(recipe, "fp64").weights, "fp64")
    batch = Sampler(recipe).next_batch()
    for row, positions, logits in zip(
        batch.tokens, batch.positions, network.logits(batch), strict=True
    ):
        starts = np.flatnonzero(positions == 0)[1:]
        assert len(starts)
        alone = [network.logits(Batch(None, each[None], None))[0] for each in np.split(row, starts)]
        np.testing.assert_allclose(logits, np.concatenate(alone), atol=1e-12)


def test_two_sources_of_positions_are_refused():
    with pytest.raises(UsageError, match="choose one"):
        Data(irregular=True, packed=True)


def mean_of_means(network, parts, empty=()):
    """`empty` is the list of losses that stands for a part without labels."""
    losses = [token_losses(network.logits(part), part.labels) for part in parts]
    return np.mean([mean for each in losses for mean in ([each.mean()] if each.size else empty)])


def split(batch, count):
    return [batch.share(index, count) for index in range(count)]


def message(layout, wrong_step, wrong_loss, resumed=PACKED):
    """The verdict on a run that resumes after step 1, and has one wrong loss."""
    first = Phase(layout, PACKED, [Train(1), Save()])
    second = Phase(layout, resumed, [Load(), Train(2)], first)
    training, steps = NetworkTraining(PACKED, "fp64"), []
    for number in (1, 2, 3):
        sampler = Sampler(training.recipe)
        sampler.seek(training.sampler.consumed)
        network = Network(PACKED.model, dict(training.weights), "fp64")
        done = training.step()
        loss = wrong_loss(network, sampler.next_batch()) if number == wrong_step else done.loss
        norm = np.sqrt(sum(np.sum(each**2) for each in done.gradients.values()))
        steps.append(Step(number, float(loss), done.rate, norm, done.samples))
        training.change(resumed)
    histories = {
        first: History(steps[:1], saves=[1]),
        second: History(steps[1:], loads=[Loading("step-1", 1)]),
    }
    problems = judge(Scenario("any", [MatchesReferee(second)]), histories, lambda _: {}).problems
    assert f"leaves the referee at step {wrong_step}, first in the forward pass" in problems[0]
    return "\n".join(problems[1:])


MEANS = "a mean of means over the"
MISTAKES = {
    "replicas": (1, lambda n, b: mean_of_means(n, split(b, 2)), f"{MEANS} data-parallel ranks"),
    "two axes": (
        1,
        lambda n, b: mean_of_means(n, split(b, 4)),
        f"{MEANS} micro-batches and {MEANS} data-parallel ranks",
    ),
    # Here one replica has no labels, nor has one micro-batch of the other.
    "either axis": (
        2,
        lambda n, b: mean_of_means(n, split(b, 2), empty=[0]),
        f"{MEANS} micro-batches, or {MEANS} data-parallel ranks",
    ),
    "crossing": (3, lambda n, b: n.loss(replace(b, mask=None)), "attention that crosses documents"),
    "no packing": (
        1,
        lambda n, b: n.loss(replace(b, mask=None, positions=None)),
        "attention that crosses documents and positions that do not restart in each document",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_failure_names_the_mistake_that_gives_its_loss(name):
    step, loss, cause = MISTAKES[name]
    assert f"Likely cause: {cause}. " in message(Layout(dp=2), step, loss)


def test_a_mistake_is_named_after_a_change_of_the_batch_size():
    halved = replace(PACKED, data=replace(PACKED.data, batch=4))
    step, loss, cause = MISTAKES["crossing"]
    assert cause in message(Layout(), step, loss, halved)


@pytest.mark.parametrize(
    "loss",
    [
        lambda network, batch: network.loss(batch) + 0.01,
        lambda network, batch: np.nan,
        lambda network, batch: mean_of_means(network, split(batch, 2)),  # there are no replicas
    ],
)
def test_no_mistake_is_named_without_evidence(loss):
    assert "Likely cause" not in message(Layout(), 1, loss)
