"""The recipe in `examples/ctest`, under the real cmake and ctest."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from sameloss.suite.run import catalogue

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ctest"), reason="cmake and ctest are not installed"),
]
KNOWN = "paddle_cases.test_known.TestKnown.test_cosine_from_last_epoch"
SKIPS = "paddle_cases.test_low_precision.TestLowPrecision.test_adamw_8bit"


@pytest.fixture(scope="module")
def ctest(tmp_path_factory):
    build = tmp_path_factory.mktemp("a build")
    options = ("-DSAMELOSS_FRAMEWORK=paddle", f"-DPython3_EXECUTABLE={sys.executable}")
    configure = ["cmake", "-S", ROOT / "examples/ctest", "-B", build, *options]
    subprocess.run(configure, check=True, timeout=600)

    def run(*words, **variables):
        environment = os.environ | variables
        return subprocess.run(
            ["ctest", *words],
            cwd=build,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


def outcomes(done):
    return dict(re.findall(r"Test +#\d+: (\S+) \.*[ *]+(\w+)", done.stdout))


def test_each_case_is_an_entry_with_its_labels_and_ranks(ctest):
    entries = {
        entry["name"]: {each["name"]: each["value"] for each in entry["properties"]}
        for entry in json.loads(ctest("--show-only=json-v1").stdout)["tests"]
    }
    assert list(entries) == [case.id for case in catalogue.select(framework="paddle")]
    two_stages = entries["paddle_cases.test_parity.TestParity.test_two_stages"]
    assert (two_stages["LABELS"], two_stages["PROCESSORS"]) == (["full", "paddle", "quick"], 2)
    assert entries[KNOWN]["LABELS"] == ["full", "paddle"]


def test_a_known_failure_is_green_and_a_skip_is_a_skip(ctest):
    done = ctest("-R", f"^({KNOWN}|{SKIPS})$")
    assert (done.returncode, outcomes(done)) == (0, {KNOWN: "Passed", SKIPS: "Skipped"})


def test_a_red_case_is_red(ctest):
    done = ctest("-R", f"^{SKIPS}$", SAMELOSS_FAIL_ON_SKIP="1")
    assert done.returncode
    assert outcomes(done) == {SKIPS: "Failed"}
