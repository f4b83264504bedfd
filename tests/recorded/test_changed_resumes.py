"""Stored checks of resumes, replayed with one thing changed."""

from dataclasses import replace

import pytest
from recorded import store
from trainers.catalogue import checks

from sameloss.common.state.keys import Kind
from sameloss.suite.check.recording import Form, Saved


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [("workers", "skip", "workers in step-8"), ("python_state", "pass", "rng/Python left out")],
)
def test_an_ignored_generator_hides_only_its_own_saved_copy(name, status, said):
    group, check = checks()["stateful python --ignore rng/Python"]
    runs = store.stored(group)[check.name]
    for label, run in runs.items():
        for entries in (each for save in run.saves for each in save.files.values()):
            entries[name] = Saved(Form.TENSOR, label.removesuffix(", again"), Kind.RNG)
    replace(check, status=status, says=[said]).verify(store.replay(check, runs))
