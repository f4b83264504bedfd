"""Runs `sameloss reshard --model`, axis by axis, for each type of model that both libraries have.

A type with no row in `published.py` gets the configuration that Transformers writes by default.
"""

import argparse
import json
import os
import subprocess
import textwrap
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from sameloss.common.models.published import CONFIGS
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.scenario import Case, MatchesReferee, Scenario
from sameloss.suite.run.runner import Runner
from sameloss.suite.scenarios import models
from sameloss.suite.scenarios.patterns import AFTER, BEFORE, goes_on
from sameloss.suite.settings import Settings

# Each runs in its library's interpreter, and ends with a line of JSON.
PADDLEFORMERS_TYPES = """
import json
from paddleformers.transformers.auto.configuration import CONFIG_MAPPING_NAMES
print(json.dumps(list(CONFIG_MAPPING_NAMES)))
"""
TRANSFORMERS_DEFAULTS = """
import json, sys
from transformers import CONFIG_MAPPING
known = (name for name in sys.argv[1:] if name in CONFIG_MAPPING)
print(json.dumps([json.loads(CONFIG_MAPPING[name]().to_json_string()) for name in known]))
"""


def asked(python, program, *arguments):
    done = subprocess.run([python, "-c", program, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def configs_of(types, settings):
    types = types or asked(settings.python("paddleformers"), PADDLEFORMERS_TYPES)
    rows = [config for config in CONFIGS if config["model_type"] in types]
    others = sorted(set(types) - {config["model_type"] for config in rows})
    return rows + asked(settings.python("transformers"), TRANSFORMERS_DEFAULTS, *others)


def cases_of(config):
    """Train in each framework and on each axis, and then hand over through each export."""
    recipe, one = models.for_export(models.recipe_for(config)), Layout()
    exporting = (Train(BEFORE), Save(huggingface=True), Train(AFTER))
    savers = {name: Phase(one, recipe, exporting, framework=name) for name in ("torch", "paddle")}
    checks = {f"{name}:{one}": (MatchesReferee(saver),) for name, saver in savers.items()}
    for layout in (Layout(tp=2), Layout(pp=2)):
        alone = Phase(layout, recipe, (Train(BEFORE + AFTER),), framework="paddle")
        checks[f"paddle:{layout}"] = (MatchesReferee(alone),)
    for giver, taker, layout in (
        ("paddle", "torch", one),
        ("torch", "paddle", one),
        ("torch", "paddle", Layout(tp=2, pp=2)),
    ):
        loader = Phase(layout, recipe, (Load(), Train(AFTER)), savers[giver], taker)
        checks[f"{giver}:{one} to {taker}:{layout}"] = goes_on(loader)[::-1]
    family = config["model_type"]
    return [Case(f"{family} {name}", Scenario(family, each)) for name, each in checks.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all that both libraries have")
    parser.add_argument("--width", type=int, default=200, help="of a message (default: 200)")
    parser.add_argument("--out", type=Path, help="keep the files of failed cases here")
    arguments = parser.parse_args()
    settings = Settings.from_environment()
    cases = [case for config in configs_of(arguments.types, settings) for case in cases_of(config)]
    with Runner(settings, ["transformers", "paddleformers"], arguments.out) as runner:
        for case in cases:
            runner.start(case)
        for result in map(runner.result, cases):
            message = textwrap.shorten(result.message, arguments.width)
            print(f"{result.id:<46} {result.status:<5} {message}", flush=True)


if __name__ == "__main__":
    main()
