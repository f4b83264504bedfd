"""JUnit XML, against a schema of what both Jenkins' xUnit plugin and Maven Surefire accept."""

import pytest
from lxml import etree

from sameloss.suite.report.outputs import write_reports
from sameloss.suite.results import STATUSES, Result, Run

# Written for this test: the elements and attributes that those two schemas have in common.
SCHEMA = """
<schema xmlns="http://www.w3.org/2001/XMLSchema" xmlns:xs="http://www.w3.org/2001/XMLSchema">
  <element name="testsuite"><complexType>
    <sequence>
      <element name="properties" minOccurs="0"><complexType><sequence>
        <element name="property" maxOccurs="unbounded"><complexType>
          <attribute name="name" use="required"/><attribute name="value" use="required"/>
        </complexType></element>
      </sequence></complexType></element>
      <element name="testcase" maxOccurs="unbounded"><complexType>
        <sequence>
          <choice minOccurs="0">
            <element name="failure"><complexType mixed="true">
              <attribute name="type" use="required"/><attribute name="message"/>
            </complexType></element>
            <element name="error"><complexType mixed="true">
              <attribute name="type" use="required"/><attribute name="message"/>
            </complexType></element>
            <element name="skipped"><complexType><attribute name="message"/></complexType></element>
          </choice>
          <element name="system-out" type="string" minOccurs="0"/>
        </sequence>
        <attribute name="name" use="required"/><attribute name="classname"/>
        <attribute name="time" type="decimal" use="required"/>
      </complexType></element>
    </sequence>
    <attribute name="name" use="required"/><attribute name="time" type="decimal"/>
    <attribute name="tests" type="integer" use="required"/>
    <attribute name="failures" type="integer" use="required"/>
    <attribute name="errors" type="integer" use="required"/>
    <attribute name="skipped" type="integer" use="required"/>
  </complexType></element>
</schema>
"""


def written(run, folder):
    write_reports(run, folder)
    suites = [etree.parse(path).getroot() for path in sorted(folder.glob("junit/*.xml"))]
    for suite in suites:
        etree.XMLSchema(etree.fromstring(SCHEMA)).assertValid(suite)
    return suites


def test_each_status_with_its_real_time_and_output(tmp_path, capfd):
    results = [
        Result(f"m.Test.test_{status}", status, 1.25, "Why.\nMore.", logs={"rank1.log": status})
        for status in STATUSES
    ]
    (suite,) = written(Run({"torch": "2.13.0"}, results), tmp_path)
    assert dict(suite.attrib) == {
        "name": "m.Test",
        "tests": "8",
        "time": "10.000",
        "failures": "1",
        "errors": "3",
        "skipped": "1",
    }
    assert suite.xpath("properties/property[@name='torch']/@value") == ["2.13.0"]
    outcomes = {"fail": "failure", "skip": "skipped"}
    outcomes |= dict.fromkeys(("error", "timeout", "crash"), "error")
    for status in STATUSES:
        (case,) = suite.xpath(f"testcase[@classname='m.Test'][@name='test_{status}']")
        assert case.get("time") == "1.250"
        assert [child.tag for child in case[:-1]] == list(filter(None, [outcomes.get(status)]))
        assert case[-1].text.endswith(f"--- rank1.log ---\n{status}")
    (timeout,) = suite.xpath("//error[@type='timeout']")
    assert (timeout.get("message"), timeout.text) == ("Why.", "Why.\nMore.")
    assert "known: Why." in suite.findtext("testcase[@name='test_known']/system-out")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("status", ["fail", "skip", "pass"])
def test_markup_and_control_characters_stay_text(tmp_path, status):
    text = '<a b="c">&amp; \x1b[31mred\x1b[0m \x00\udc80 é ]]>'
    result = Result(f"m.Test.{text}", status, message=text, logs={text: text})
    (suite,) = written(Run({text: text}, [result]), tmp_path)
    shown = r'<a b="c">&amp; red \x00\udc80 é ]]>'
    assert suite.find("testcase").get("name") == shown
    assert suite.findtext("testcase/system-out").count(shown) >= 2


@pytest.mark.parametrize("case", ["check", "python ../train.py", "../../a/b.c", "x" * 300 + ".y"])
def test_any_id_is_kept_and_its_file_stays_in_the_folder(tmp_path, case):
    (suite,) = written(Run({}, [Result(case, "pass")]), tmp_path / "out")
    (test,) = suite
    assert f"{test.get('classname')}.{test.get('name')}".removeprefix("sameloss.") == case
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_earlier_runs_files_are_replaced(tmp_path):
    written(Run({}, [Result("m.Old.test", "fail"), Result("m.New.test", "fail")]), tmp_path)
    (suite,) = written(Run({}, [Result("m.New.test", "pass")]), tmp_path)
    assert (suite.get("name"), suite.get("failures")) == ("m.New", "0")


def test_what_never_ran_is_an_error(tmp_path):
    run = Run({}, [Result("m.Test.a", "pass")], unfinished=["m.Test.b"], merged_shards=[(1, 2)])
    errors = [e.get("message") for suite in written(run, tmp_path) for e in suite.iter("error")]
    assert errors == ["The run was interrupted.", "Shard 2/2 is missing."]
