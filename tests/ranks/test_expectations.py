"""Expectations: how their files are read, and which results they change."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from sameloss.common.errors import UsageError
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.results import Result
from sameloss.suite.run import expectations_file
from sameloss.suite.run.catalogue import all_cases
from sameloss.suite.run.expectations import reconcile, workaround_links

ROOT = Path(__file__).parents[2]
CASES = all_cases()
KNOWN = "torch_cases.test_known.TestKnown"
(CASE,) = (case for case in CASES if case.id == f"{KNOWN}.test_padding_row_is_read")
FILE = f"""\
format = 1

[[expectation]]
case = "suite.*"
status = "timeout"
message = "did not end"
reason = "The link is slow."

[[expectation]]
case = "{CASE.id}"
versions = {{ torch = ">=2.7,<3" }}
device = "cpu"
status = "fail"
message = 'row \\d is wrong'
reason = "Der Kernel überspringt die Zeile."
link = "https://example.org/1"
"""
FAILED = Result(CASE.id, "fail", message="Sadly, row 0 is wrong.", device="cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my expectations.toml"


def read(path, text=FILE, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return expectations_file.read(path, CASES)


def reconciled(path, result=FAILED, version="2.13.0+cpu", case=CASE, text=FILE):
    return reconcile(read(path, text), case, result, {"torch": version})


def test_the_described_failure_is_known(path):
    result = reconciled(path)
    assert (result.status, result.message, result.red) == ("known", FAILED.message, False)
    assert "überspringt die Zeile. https://example.org/1" in result.explanation


def test_a_pass_is_fixed_and_names_the_entry(path):
    result = reconciled(path, replace(FAILED, status="pass", message=""))
    assert (result.status, result.red) == ("fixed", False)
    assert f"{path}:9" in result.explanation


@pytest.mark.parametrize(
    "change",
    [
        {"message": "row x is wrong"},
        {"status": "error"},
        {"status": "crash"},
        {"status": "timeout"},
    ],
)
def test_another_failure_stays_red(path, change):
    failed = replace(FAILED, **change)
    result = reconciled(path, failed)
    assert result.status == failed.status
    assert "not the known failure" in result.explanation


@pytest.mark.parametrize("status", ["fail", "pass"])
@pytest.mark.parametrize(
    ("device", "situation"),
    [
        ("gpu", {}),
        ("cpu", {"version": "2.6.0"}),
        ("cpu", {"version": "3.0.0"}),
        ("cpu", {"version": "a vendor's build"}),
        ("cpu", {"case": replace(CASE, id=f"{CASE.id}_too")}),
        ("cpu", {"case": replace(CASE, plant="some:fault")}),
    ],
)
def test_an_entry_reaches_no_further_than_it_says(path, status, device, situation):
    result = replace(FAILED, status=status, device=device)
    assert reconciled(path, result, **situation) == result


def test_a_skip_stays_a_skip(path):
    skipped = replace(FAILED, status="skip")
    assert reconciled(path, skipped) == skipped


@pytest.mark.parametrize(
    "version", ["2.14.0.dev20260101+cu130", "2.8.0a0+git1234", "0.0.0+7688495"]
)
def test_nightlies_count_as_newer(path, version):
    assert reconciled(path, version=version, text=FILE.replace(",<3", "")).status == "known"


def test_any_one_of_several_entries_is_enough(path):
    assert reconciled(path, text=FILE.replace("suite.*", "torch_cases.*")).status == "known"


def test_a_glob_with_versions_leaves_the_other_framework_alone(path):
    (_, entry) = read(path, FILE.replace(CASE.id, "*.test_known.*"))
    assert {case.frameworks[0] for case in CASES if entry.names(case)} == {"torch"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8-sig"),
        (FILE, "utf-16"),
        (f"\ufeff{FILE}", "utf-16-be"),
        (FILE.replace("\n", "\r\n"), "utf-8"),
        (FILE.replace('"cpu"', '"CPU"').replace('"fail"', '"Fail "'), "utf-8"),
        (FILE.replace('"torch_cases', '"sameloss.torch_cases'), "utf-8"),
        (
            FILE.replace('versions = { torch = ">=2.7,<3" }', 'versions.torch = ">=2.7, <3"'),
            "utf-8",
        ),
    ],
    ids=["bom", "utf16", "utf16_be", "crlf", "letter_case", "unittest_id", "dotted_key"],
)
def test_files_as_people_save_them(path, text, encoding):
    assert read(path, text, encoding) == read(path)


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("format = 1", "", 1, "must start with format = 1"),
        ("format = 1", "format = true", 1, "must start with format = 1"),
        ("format = 1", "\nformat = 2", 2, "reads format 1 only"),
        ("[[expectation]]", "[[expectations]]", 3, "did you mean expectation?"),
        ("device =", "devcie =", 12, "did you mean device?"),
        ('status = "fail"', 'Status = "fail"', 13, "did you mean status?"),
        ('status = "fail"', "", 9, "has no status"),
        ('"fail"', '"pass"', 13, "one of fail, error, timeout, crash"),
        ('"cpu"', '"gpu:0"', 12, "no kind of device"),
        ('"cpu"', '"CUDA"', 12, "write gpu for cuda"),
        ('"cpu"', '["cpu"]', 12, "device must be some text"),
        ('"The link is slow."', '" "', 7, "reason must be some text"),
        ("row_is_read", "row_is_red", 10, f"did you mean {CASE.id}?"),
        (f"{KNOWN}.", "", 10, f"did you mean {CASE.id}?"),
        ("suite.*", "nothing.*", 4, "`sameloss list`"),
        ("is wrong'", "is (wrong'", 14, "no regular expression"),
        ("is wrong'", "is wrong|'", 14, "matches any failure"),
        ("did not end", ".+", 6, "matches any failure"),
        (">=2.7,<3", "2.7", 11, "no version specifier"),
        ('">=2.7,<3"', "2.7", 11, "no version specifier"),
        ('{ torch = ">=2.7,<3" }', '">=2.7"', 11, "must be a table"),
        ("{ torch", "{ pytorch", 11, "one of torch, paddle"),
        ("{ torch", "{ paddle", 11, "does not run paddle"),
    ],
)
def test_a_mistake_gets_its_place(path, right, wrong, line, words):
    with pytest.raises(UsageError) as raised:
        read(path, FILE.replace(right, wrong))
    assert re.fullmatch(f"{re.escape(str(path))}:{line}: .*{re.escape(words)}.*", str(raised.value))


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        (FILE.replace('"cpu"', "cpu"), "utf-8", "not valid TOML.*line 12"),
        (FILE + 'note = """open\n', "utf-8", "not valid TOML.*line 17"),
        ("format = 1\n[expectation]\n", "utf-8", r":2: each entry must start with \[\["),
        (FILE, "cp1252", ":15: this is not UTF-8"),
        (FILE + "#" * expectations_file.MAX_BYTES, "utf-8", "over the limit of 1 MiB"),
    ],
    ids=["bare_word", "open_string", "one_table", "cp1252", "too_large"],
)
def test_a_broken_file_is_refused(path, text, encoding, words):
    with pytest.raises(UsageError, match=f"^{re.escape(str(path))}.*{words}"):
        read(path, text, encoding)


def test_a_workaround_links_to_the_bug_in_this_version():
    name, built_in = "fsdp2_divides_over_gloo", expectations_file.load()
    result = Result("a", "pass", device="cpu", workarounds=(name,))
    for version in ("2.8.0", "2.13.0"):
        assert f"/v{version}/" in workaround_links(built_in, result, {"torch": version})[name]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_workaround_has_a_link(framework):
    result = Result("a", "pass", workarounds=tuple(backend_for(framework).workarounds))
    links = workaround_links(expectations_file.load(), result, {framework: "1"})
    assert tuple(links) == result.workarounds


def test_a_missing_file_is_refused(path):
    with pytest.raises(UsageError, match="cannot be read: No such file"):
        expectations_file.load(path)


@pytest.mark.parametrize(
    "built_in", expectations_file.built_in(), ids=lambda each: each.parent.name
)
def test_each_built_in_entry_names_a_case(built_in):
    assert expectations_file.read(built_in, CASES)


def test_each_entry_for_the_test_device_names_a_case_that_runs_there():
    for entry in expectations_file.read(ROOT / "tests/devices/expectations.toml", CASES):
        for phase in (p for case in CASES if entry.names(case) for p in case.scenario.phases):
            assert not backend_for(phase.framework).obstacle(phase, "testdevice")


def test_the_findings_page_has_every_finding_and_its_link():
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    patterns = re.findall(r"\| `sameloss run -k (\w+)` \|", page)
    selected = [[case.id for case in CASES if pattern in case.id] for pattern in patterns]
    assert sorted(selected) == sorted([case.id] for case in CASES if ".test_known." in case.id)
    assert [each.link for each in expectations_file.load() if f"({each.link})" not in page] == []


def test_the_example_on_the_findings_page_is_valid(path):
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len(read(path, example)) == 1


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SAMELOSS_")} | variables
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )


def test_a_bad_file_stops_the_command(path, tmp_path):
    path.write_text("format = 1\nfromat = 1\n")
    done = python("sameloss", "run", "--expectations", path, "--out", tmp_path / "out")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"sameloss: {path}:2: unknown key 'fromat': did you mean format?\n"


@pytest.mark.slow_except("sameloss")
@pytest.mark.parametrize("driver", ["sameloss", "unittest"])
def test_a_vendors_file_adds_to_the_built_in_ones(path, tmp_path, driver):
    """In real ranks: a case that passes despite its entry, and one with a built-in entry."""
    framework = next((name for name in ("paddle", "torch") if find_spec(name)), None)
    if not framework:
        pytest.skip("no framework is installed")
    names = {
        "torch": ("padding_row_is_read", "damaged_shard_is_refused"),
        "paddle": ("padding_row_is_zeros", "cosine_from_last_epoch"),
    }
    passes, fails = (f"{framework}_cases.test_known.TestKnown.test_{n}" for n in names[framework])
    path.write_text(FILE.replace("suite.*", passes), encoding="utf-8")
    if driver == "sameloss":
        options = ("-k", passes, "-k", fails, "--expectations", path, "--out", tmp_path)
        done = python("sameloss", "run", *options)
    else:
        variables = {"SAMELOSS_EXPECTATIONS": str(path), "SAMELOSS_OUT": str(tmp_path)}
        done = python("unittest", passes, fails, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    statuses = {result["id"]: result["status"] for result in results}
    assert statuses[passes] == "fixed"
    assert statuses[fails] in ("known", "fixed")  # the latter once the framework is mended


def test_a_known_failure_is_explained_without_saying_it_twice(path):
    assert reconciled(path).explanation.count("row 0 is wrong") == 1


def test_the_example_for_vendors_is_valid(path):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/vendors.md").read_text(), re.DOTALL)
    assert [each.device for each in read(path, example)] == ["npu"]
