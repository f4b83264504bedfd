"""Lets mypy check this backend's modules against the suite's protocols. It is never run."""

from sameloss.paddle_cases.backend import (
    device,
    export,
    hooks,
    loader,
    porting,
    porting_optimizer,
    probe,
    rehearsal,
    trainer,
    transport,
)
from sameloss.suite.backend import parts
from sameloss.suite.backend.porting import PortingModule, PortingOptimizerModule

DEVICE: parts.DeviceModule = device
EXPORT: parts.ExportModule = export
HOOKS: parts.HooksModule = hooks
LOADER: parts.LoaderModule = loader
PORTING: PortingModule = porting
PORTING_OPTIMIZER: PortingOptimizerModule = porting_optimizer
PROBE: parts.ProbeModule = probe
REHEARSAL: parts.RehearsalModule = rehearsal
TRAINER: parts.TrainerModule = trainer
TRANSPORT: parts.TransportModule = transport
