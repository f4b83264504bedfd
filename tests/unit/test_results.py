"""`results.json`: what is written comes back, and what is not ours is refused in one line."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sameloss.common.errors import UsageError
from sameloss.suite.report import reading
from sameloss.suite.report.reading import read_run
from sameloss.suite.results import Curve, Difference, Gaps, Result, Run, as_json

DIFFERENCE = Difference("parameters/embed.weight", 2, 0.5, 1e-6, "stage 1, rank 1")
FAILURE = Result(
    "torch_cases.test_resume.TestResume.test_mid_epoch",
    "fail",
    3.1,
    "It leaves at step 2: β₂.",
    lost=("optimizer",),
    device="cpu",
    transport="gloo",
    notes=("A note.",),
    closest=DIFFERENCE,
    differences=(DIFFERENCE,),
    curves=(Curve("torch 1_2_1", (1, 2), (4.761741757392883, 0.1 + 0.2), (1,), (1,)),),
    gaps=(Gaps("against the referee", (1, 2), (0.0, 0.5), (1e-6, 1e-6)),),
    logs={"rank0.log": "text"},
    folder="results/x/",
    repeat="sameloss run -k mid_epoch",
)
RUN = Run({"torch": "2.13.0"}, [FAILURE], (1, 2), ["a.B.c"], 4.5, [(1, 3)])


def saved(tmp_path, content):
    path = tmp_path / "results.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def with_result(**fields):
    return {"format": 1, "results": [{"id": "a", "status": "pass", **fields}]}


def test_every_field_comes_back_from_the_folder_or_the_file(tmp_path):
    RUN.write(tmp_path)
    assert read_run(tmp_path) == read_run(tmp_path / "results.json") == RUN


def test_what_is_not_finite_is_stored_as_null_and_still_fails_its_bound(tmp_path):
    curve = Curve("a", (1, 2, 3), (1.0, math.nan, math.inf))
    closest = Difference("loss", 2, math.inf, 1.0)
    Run({}, [Result("a", "fail", curves=(curve,), closest=closest)]).write(tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert stored["results"][0]["curves"][0]["losses"] == [1.0, None, None]
    (result,) = read_run(tmp_path).results
    assert [math.isnan(loss) for loss in result.curves[0].losses] == [False, True, True]
    assert result.closest.ratio == math.inf


def test_text_that_is_no_unicode_comes_back(tmp_path):
    odd = "a\udc80\x00"
    run = Run({odd: odd}, [Result(odd, "fail", message=odd, logs={odd: odd})])
    run.write(tmp_path)
    assert read_run(tmp_path) == run


def test_the_minimal_form_with_unknown_keys(tmp_path):
    document = with_result(seconds=3, lost=["rng"], message=None, later={"key": 1})
    run = read_run(
        saved(tmp_path, {**document, "format": 1.0, "environment": {"seed": 7}, "x": []})
    )
    assert run == Run({"seed": "7"}, [Result("a", "pass", 3.0, lost=("rng",))])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    text = json.dumps({"format": 1, **as_json(RUN)}, indent=2, ensure_ascii=False)
    assert read_run(saved(tmp_path, text.replace("\n", "\r\n").encode(encoding))) == RUN


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "it is empty"),
        (b'{"format": 1, "results": [{"id', "damaged or is not JSON .*line 1"),
        (b"\x80\x04\x95\xff\xfe", "damaged or is not JSON"),
        pytest.param(b"[" * 200_000, "damaged or is not JSON", id="deep"),
        ([1, 2], "not a results file"),
        ({"results": []}, "not a results file"),
        ({"format": "pt", "results": []}, r"Expected `int`, got `str` - at `\$.format`"),
        ({"format": 1, "step": 4}, "not a results file"),
        ({"format": 2}, "format 2, newer than 1: upgrade"),
        ({"format": 1, "results": [{"id": "a"}]}, r"field `status` - at `\$.results\[0\]`"),
        ({"format": 1, "results": [], "shard": [3, 2]}, "no shard 3/2"),
        ({"format": 1, "results": [], "shard": [1]}, r"length 2, got 1 - at `\$.shard`"),
        (with_result(status="ok\n\x1b[2J"), "status is .*not one of pass"),
        (with_result(id=" "), "id is empty"),
        (with_result(seconds="soon"), r"Expected `float`, got `str` - at .*seconds"),
        (with_result(seconds=-1), "seconds must be a time from 0 up"),
        (with_result(lost="rng"), "Expected `array`, got `str` - at .*lost"),
        (with_result(curves=[{"label": "a", "steps": [1], "losses": []}]), "lacks a value"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, complaint):
    with pytest.raises(UsageError, match=f"cannot read .*results.json: .*{complaint}") as caught:
        read_run(saved(tmp_path, content))
    assert str(caught.value).isprintable()


def test_a_folder_without_results_and_a_file_that_is_too_large(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"results\.json: no such file"):
        read_run(tmp_path)
    monkeypatch.setattr(reading, "MAX_MEBIBYTES", 1)
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        read_run(saved(tmp_path, with_result(message="x" * 2**20)))


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_value_in_any_place_is_read_or_refused(tmp_path, data):
    document = {"format": 1, **as_json(RUN)}
    holder, key = data.draw(st.sampled_from(list(slots(document))))
    holder[key] = data.draw(st.sampled_from([None, True, -1, 10**400, 1.5, "", [], [[]], {}]))
    try:
        run = read_run(saved(tmp_path, document))
    except UsageError as error:
        assert str(error).startswith("cannot read")
    else:
        run.write(tmp_path)
        assert as_json(read_run(tmp_path)) == as_json(run)
