"""`port_pair.py` with the same starting weights in both frameworks, as a baseline needs them.

It takes the same arguments. `start=N` gives other weights. In Torch, `masks=N` gives dropout other
masks (`any` for new ones each time), `ulp=N` moves one weight by its last bit before the update of
step N, and `late=N` smooths the labels a little from step N on.
"""

import sys
import zlib

import numpy as np
import port_pair

OPTIONS = dict(each.split("=") for each in sys.argv if "=" in each)


def weights(name, shape, seed):
    """The shape is Torch's. Norms keep their ones and zeros."""
    mark = zlib.crc32(name.replace("twin", "embed").encode())
    random = np.random.RandomState([int(OPTIONS.get("start", seed)), mark])
    return random.uniform(-0.25, 0.25, shape).astype("float32")


def is_drawn(name):
    return name.split(".")[0] not in ("bn", "norm", "last")


class InTorch(port_pair.InTorch):
    def __init__(self, seed, words):
        super().__init__(seed, words)
        for name, parameter in self.model.named_parameters():
            if is_drawn(name):
                parameter.data.copy_(self.tensor(weights(name, tuple(parameter.shape), seed)))
        masks = OPTIONS.get("masks", seed)
        self.torch.seed() if masks == "any" else self.torch.manual_seed(int(masks))
        self.steps = 0

    def loss(self, logits, labels):
        self.steps += 1
        smoothing = 0.01 if self.steps >= int(OPTIONS.get("late", 10**9)) else 0.0
        return self.torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    def update(self, step):
        if step == int(OPTIONS.get("ulp", 0)):
            self.model.see.weight.data.view(self.torch.int32)[0, 0] += 1
        super().update(step)


class InPaddle(port_pair.InPaddle):
    def __init__(self, seed, words):
        super().__init__(seed, words)
        for name, parameter in self.model.named_parameters():
            if is_drawn(name):
                is_linear = parameter.ndim == 2 and name not in ("embed.weight", "twin.weight")
                values = weights(name, parameter.shape[:: -1 if is_linear else 1], seed)
                parameter.set_value(np.ascontiguousarray(values.T) if is_linear else values)


if __name__ == "__main__":
    port_pair.InTorch, port_pair.InPaddle = InTorch, InPaddle
    port_pair.main(*sys.argv[1:])
