"""Rank files that libraries wrote become whole tensors, and what is wrong with them is named."""

from pathlib import Path

from writers.checking import check_all

SAMPLES = Path(__file__).parents[1] / "samples"


def test_every_sample_is_what_its_library_merges(command, tmp_path):
    check_all(SAMPLES, command, tmp_path)
