"""JUnit XML: the results are replayed through unittest-xml-reporting, one file for each class."""

import io
import re
import unittest
from functools import partial
from typing import Any
from xml.etree import ElementTree

from xmlrunner import XMLTestRunner
from xmlrunner.result import _TestInfo, _XMLTestResult

from sameloss.suite.report.ownership import SIGNATURE
from sameloss.suite.report.text import first_line, one_line, printable, unbroken
from sameloss.suite.results import Result, Run

DECLARATION = b"<?xml version='1.0' encoding='UTF-8'?>\n"
# The library writes these, and the schemas of Jenkins' xUnit plugin or of Surefire refuse them.
UNCOMMON = {
    "testsuite": ("file", "timestamp"),
    "testcase": ("file", "line", "timestamp"),
    "skipped": ("type",),
}


def file_names(run: Run) -> list[str]:
    return sorted({f"TEST-{_class_name(case)}.xml" for case in _cases(run)})


def render(run: Run) -> dict[str, bytes]:
    """Return the contents of the XML files, by file name."""
    suite: Any = unittest.TestSuite(map(_Replay, _cases(run)))
    suite.properties = {one_line(key): unbroken(value) for key, value in run.environment.items()}
    xml = io.BytesIO()
    resultclass = partial(_XMLTestResult, infoclass=_Recorded)
    XMLTestRunner(xml, "", stream=io.StringIO(), resultclass=resultclass).run(suite)

    files = {}
    for testsuite in ElementTree.fromstring(xml.getvalue()):
        for element in testsuite.iter():
            for name in UNCOMMON.get(element.tag, ()):
                element.attrib.pop(name, None)
        text = ElementTree.tostring(testsuite, "unicode").encode()
        files[f"TEST-{testsuite.get('name')}.xml"] = DECLARATION + SIGNATURE + text
    return files


def _cases(run: Run) -> list[Result]:
    """What never ran is written as an error, so that a CI system shows an incomplete run red."""
    absent = [Result(case, "error", message="The run was interrupted.") for case in run.unfinished]
    absent += [
        Result(f"shards.{index}_of_{count}", "error", message=f"Shard {index}/{count} is missing.")
        for index, count in run.missing_shards
    ]
    return [*run.results, *absent]


def _test_id(case: Result) -> str:
    name = one_line(case.id)
    return name if re.match(r"[^ .]+\.[^ ]", name) else f"sameloss.{name}"


def _class_name(case: Result) -> str:
    """Return the JUnit class name, which is also part of the file name."""
    name = re.sub(r"[^\w.-]", "_", _test_id(case).split()[0], flags=re.ASCII)
    return name.rpartition(".")[0][:200]


class _Replay(unittest.TestCase):
    """Stands for a case that has already run."""

    def __init__(self, case: Result) -> None:
        super().__init__()
        self.case = case

    def id(self) -> str:
        return _test_id(self.case)

    def run(self, result: Any = None) -> None:
        result.startTest(self)
        problem = (Exception, Exception(first_line(self.case.message)), None)
        if self.case.status == "skip":
            result.addSkip(self, one_line(self.case.message))
        elif self.case.status == "fail":
            result.addFailure(self, problem)
        elif self.case.red:
            result.addError(self, problem)
        else:
            result.addSuccess(self)
        result.stopTest(self)


class _Recorded(_TestInfo):  # type: ignore[misc]
    """Gives the library the time and output of the real run, in place of the replay's."""

    def __init__(self, result: Any, test: _Replay, *outcome: Any) -> None:
        super().__init__(result, test, *outcome)
        case = test.case
        self.test_name = _class_name(case)
        self.elapsed_time = case.seconds
        self.test_exception_name = case.status
        self.test_exception_info = printable(case.explanation) if case.red else ""
        output = [f"--- {name} ---\n{log}" for name, log in case.logs.items()]
        if not case.red and (case.explanation or case.status != "pass"):
            output.insert(0, f"{case.status}: {case.explanation}")
        self.stdout = printable("\n".join(output))

    def test_finished(self) -> None:
        pass
