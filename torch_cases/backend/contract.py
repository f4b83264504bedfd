"""Lets mypy check this backend's modules against the suite's protocols. It is never run."""

from sameloss.suite.backend import parts
from sameloss.torch_cases.backend import device, transport
from sameloss.torch_cases.backend.library import referee
from sameloss.torch_cases.backend.library import trainer as library
from sameloss.torch_cases.backend.training import export, loader, trainer

DEVICE: parts.DeviceModule = device
EXPORT: parts.ExportModule = export
LIBRARY: parts.LibraryModule = library
LOADER: parts.LoaderModule = loader
REFEREE: parts.RefereeModule = referee
TRAINER: parts.TrainerModule = trainer
TRANSPORT: parts.TransportModule = transport
