"""Runs a phase in one rank, from joining its peers to its last action."""

import importlib
import sys
import traceback
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from sameloss.common.recording.journal import Journal
from sameloss.common.spec.device import Device
from sameloss.common.spec.phase import Call, Phase, Publish
from sameloss.suite.backend import backend_for
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker import shared_cache, workarounds
from sameloss.suite.worker.library_loop import LibraryLoop
from sameloss.suite.worker.loop import Loop, Refused


def missing_api(phase: Phase, device: Device) -> str | None:
    """The first thing that the phase needs and this interpreter lacks."""
    backend = backend_for(phase.framework)
    if phase.recipe.model.config:
        needs = list(backend.library_needs)
    else:
        needs = backend.needs(phase, device) if phase.trains else []
    needs += [name for call in phase.actions if isinstance(call, Call) for name in call.needs]
    return next((name for name in needs if not _exists(name)), None)


def _exists(dotted: str) -> bool:
    """Whether a dotted name exists. A module that fails to import raises, and causes no skip."""
    found: object = None
    parts = dotted.split(".")
    for depth, part in enumerate(parts, 1):
        if depth > 1 and hasattr(found, part):
            found = getattr(found, part)
        elif (depth == 1 or hasattr(found, "__path__")) and find_spec(
            name := ".".join(parts[:depth])
        ):
            found = importlib.import_module(name)
        else:
            return False
    return True


def run_phase(phase: Phase, context: RankContext, with_workarounds: bool) -> None:
    journal = Journal(context.folder, context.rank)
    workarounds.start(journal, with_workarounds)
    if phase.has(Publish):
        backend_for(phase.framework).referee_module().publish(context, phase.recipe, journal)
        return
    is_unaided = any(isinstance(each, Call) and each.unaided for each in phase.actions)
    if is_unaided and context.device.is_cpu:
        transport = ""
    else:
        transport = backend_for(phase.framework).transport_module().join(context)
    facts = {"transport": f"{transport} on shared devices" if context.shares_device else transport}
    kind = LibraryLoop if phase.recipe.model.config else Loop
    loop = kind(phase, context, journal) if phase.trains else None
    journal.record("facts", facts=facts)
    try:
        for action in phase.actions:
            if isinstance(action, Call):
                journal.record("call", complaint=_call(action, context))
            elif loop:
                loop.run(action)
        if loop:
            loop.finish()
    except Refused:
        pass
    journal.record("facts", facts=loop.trainer.facts if loop else {})


def _call(call: Call, context: RankContext) -> str | None:
    shared_cache.keep_out()
    if call.folder and call.folder not in sys.path:
        sys.path.insert(0, call.folder)
    # A user's module may define its cases too, but a rank lacks the libraries that run them.
    vars(importlib.import_module("sameloss"))["ScenarioTest"] = object
    module, _, name = str(call.function).partition(":")
    function = attrgetter(name)(importlib.import_module(module))
    try:
        function(context, *call.arguments)
    except AssertionError as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}"
        return str(error) or f"{call.function} failed an assertion, at {where}"
    return None
