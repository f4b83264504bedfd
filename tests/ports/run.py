"""A model and its optimizer in a framework's process. Each framework adds what only it can do."""

import resource

import numpy as np

import sameloss


class BaseRun:
    def __init__(self, model, optimizer=None, update=None, mapping=None):
        self.model, self.optimizer, self.update, self.mapping = model, optimizer, update, mapping
        self.random = np.random.RandomState(0)

    def train(self, first, last):
        return [self.update(self.model, self.optimizer, step) for step in range(first, last + 1)]

    def save(self, folder, weights_only=False, mapping=None):
        optimizer = None if weights_only else self.optimizer
        sameloss.save_portable(folder, self.model, optimizer, mapping=mapping or self.mapping)

    def save_within(self, folder, size):
        """Save while the system lets no file grow past `size` bytes."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            self.save(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def load(self, folder, weights_only=False, mapping=None):
        optimizer = None if weights_only else self.optimizer
        sameloss.load_portable(folder, self.model, optimizer, mapping=mapping or self.mapping)

    def close(self):
        """Lets the process free it."""


def fp32(setting):
    return float(np.float32(setting))


def nudged(values, random):
    """Each value moved up or down by one unit in the last place."""
    return np.nextafter(values, random.choice([-np.inf, np.inf], values.shape).astype(values.dtype))
