"""What the ranks of a traced run leave in its folder adds up to the right recording."""

import numpy as np
import pytest

from sameloss.suite.check.probe import log, store, trace
from sameloss.suite.check.probe.trace import Piece, RankFacts, Report, Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.runner.traces import with_traces


def read(folder):
    return with_traces(Recording("run", {}), folder, TracePlan(links=[{}, {}]))


def test_a_step_has_the_rates_of_all_its_updates_unless_the_run_ends_before_one(tmp_path):
    for update in ([0, [0.2]], [0, [0.1]], [1, [0.2]], [1, [0.05]], [2, [0.2]]):
        log.append(tmp_path / f"{trace.RATES}-0", update)
    assert read(tmp_path).rates == {0: [0.1, 0.2], 1: [0.05, 0.2]}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_one_rank_may_evaluate_alone_if_it_has_the_whole_model(tmp_path, is_sharded):
    for rank in range(2):
        cover = (str(rank), 0.5) if is_sharded else ("all", 1.0)
        pieces = [Piece(trace.BEFORE, "weight", *cover, np.ones(4))]
        report = Report(Trace(ranks=[RankFacts()]), rank, 2, pieces=pieces)
        trace.write(trace.report_file(tmp_path, 0, rank), report)
    report = Report(Trace(index=3, ranks=[RankFacts()]), 1, 2)
    trace.write(trace.report_file(tmp_path, trace.EVALUATION, 1), report)
    evaluation = read(tmp_path).evaluation
    if is_sharded:
        assert "only 1 of 2 ranks" in evaluation.obstacle
    else:
        assert (evaluation.obstacle, evaluation.index) == ("", 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_store_needs_little_more_room_for_many_shards(tmp_path, axis):
    values = np.random.RandomState(0).rand(1024, 1024).astype("float32")
    for rank in range(64):
        held = np.zeros(values.shape, bool)
        np.split(held, 64, axis)[rank][...] = True
        store.leave(tmp_path / str(rank), values, held)
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 1.02 * values.nbytes
    assert np.array_equal(store.take(tmp_path.iterdir(), values.shape), values)
