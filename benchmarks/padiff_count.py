"""How many of the mistakes in tests/trainers/port_pair.py PaDiff reports. It needs `padiff`.

PaDiff takes both models in one process, one batch and a tolerance. Each setting below is tried on
the right port first, and counts only if that passes. Any report counts, wherever it points.
"""

import contextlib
import importlib
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path

STEPS = 7
SETTINGS = [{}] + [  # the first is its default
    {"compare_mode": mode, "atol": atol, "rtol": 10 * atol}
    for mode in ("mean", "strict")
    for atol in (1e-7, 1e-6, 1e-5, 1e-4)
]


def passes(padiff, pair, words, options):
    sides = pair.InPaddle(0, words), pair.InTorch(0, set())
    inputs, losses, updates = [], [], []
    for side in sides:
        pixels, tokens, labels = map(side.tensor, pair.batch(1, 0, side.words))
        inputs.append({"pixels": pixels, "tokens": tokens})
        losses.append(lambda logits, side=side, labels=labels: side.loss(logits, labels))
        steps = itertools.count(1)
        updates.append(lambda side=side, steps=steps: side.update(next(steps)))
    models = [side.model for side in sides]
    with contextlib.redirect_stdout(sys.stderr if os.environ.get("VERBOSE") else io.StringIO()):
        return padiff.auto_diff(
            *models, inputs, options=dict(options), loss_fn=losses, optimizer=updates, steps=STEPS
        )


def main(folder):
    sys.path[:0] = [folder, str(Path(__file__).parent.parent / "tests/trainers")]  # logs go first
    os.environ["PADIFF_CUDA_MEMORY"] = "OFF"
    padiff, pair = map(importlib.import_module, ("padiff", "port_pair"))
    for options in SETTINGS:
        if not passes(padiff, pair, set(), options):
            print(f"{options or 'default'}: it rejects the right port")
            continue
        missed, raised = [], []
        for mistake in pair.MISTAKES:
            try:
                missed += [mistake] * passes(padiff, pair, {mistake}, options)
            except Exception as error:
                raised.append(f"{mistake} ({type(error).__name__})")
        count = len(pair.MISTAKES) - len(missed) - len(raised)
        print(f"{options or 'default'}: {count} of {len(pair.MISTAKES)}")
        print(f"  missed: {', '.join(missed) or 'none'}; raised: {', '.join(raised) or 'none'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        main(logs)
