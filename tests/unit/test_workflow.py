"""This repository's workflow, which no test can run."""

import re
from pathlib import Path

WORKFLOW = (Path(__file__).parents[2] / ".github/workflows/ci.yml").read_text()
FIRST_ON_NODE_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}


def test_no_action_needs_a_retired_node():
    used = dict(re.findall(r"uses: actions/([\w-]+)@v(\d+)", WORKFLOW))
    assert used.keys() == FIRST_ON_NODE_24.keys()
    assert [name for name, major in used.items() if int(major) < FIRST_ON_NODE_24[name]] == []


def test_kept_checkpoints_are_uploaded_with_their_hidden_files():
    (upload,) = (step for step in WORKFLOW.split("\n      - ") if "upload-artifact" in step)
    assert "include-hidden-files: true" in upload
