"""A rank's life, from joining its peers to its last action."""

import importlib
import pkgutil
from importlib.util import find_spec

from sameloss.common.device import Device
from sameloss.common.journal import Journal
from sameloss.common.phase import Call, Phase
from sameloss.suite.backend import backend_for
from sameloss.suite.worker import workarounds
from sameloss.suite.worker.loop import Loop, Refused
from sameloss.suite.worker.place import Place


def missing_api(phase: Phase, device: Device) -> str | None:
    """The first thing that the phase needs and this interpreter lacks."""
    needs = backend_for(phase.framework).needs(phase, device) if phase.trains else []
    needs += [name for call in phase.actions if isinstance(call, Call) for name in call.needs]
    return next((name for name in needs if not _exists(name)), None)


def _exists(dotted: str) -> bool:
    """A module that is there but fails to import raises: that is no reason to skip."""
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


def live(phase: Phase, place: Place, with_workarounds: bool) -> None:
    journal = Journal(place.folder, place.rank)
    workarounds.start(journal, with_workarounds)
    transport = backend_for(phase.framework).module("transport").join(place)
    facts = {"transport": transport + " on shared devices" * place.shares_device}
    loop = Loop(phase, place, journal) if phase.trains else None
    journal.record("facts", facts=facts)
    try:
        for action in phase.actions:
            if isinstance(action, Call):
                journal.record("call", complaint=_call(action, place))
            elif loop:
                loop.run(action)
        if loop:
            loop.finish()
    except Refused:
        pass
    journal.record("facts", facts=loop.trainer.facts if loop else {})


def _call(call: Call, place: Place) -> str | None:
    try:
        pkgutil.resolve_name(call.function)(place, *call.arguments)
    except AssertionError as error:
        return str(error) or f"{call.function} failed an assertion"
    return None
