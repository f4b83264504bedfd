"""Lets mypy check this backend's modules against the suite's protocols. It is never run."""

from sameloss.paddle_cases.backend import device, transport
from sameloss.paddle_cases.backend.library import trainer as library
from sameloss.paddle_cases.backend.training import export, loader, trainer
from sameloss.suite.backend import parts

DEVICE: parts.DeviceModule = device
EXPORT: parts.ExportModule = export
LIBRARY: parts.LibraryModule = library
LOADER: parts.LoaderModule = loader
TRAINER: parts.TrainerModule = trainer
TRANSPORT: parts.TransportModule = transport
