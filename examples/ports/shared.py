"""The batches and the command line of the trainers in this folder. See docs/porting.md."""

import argparse

import numpy as np

import sameloss

VOCABULARY, HIDDEN, HEADS, LAYERS = 32, 16, 2, 2


def tokens(step):
    """Rows of token ids, and the token that follows each."""
    rows = np.random.RandomState(step).randint(VOCABULARY, size=(4, 9))
    return rows[:, :-1].copy(), rows[:, 1:].copy()


def images(step):
    random = np.random.RandomState(step)
    return random.randn(8, 3, 64, 64).astype("float32"), random.randint(1000, size=8)


def main(build, update, mapping=None, prints=True):
    parser = argparse.ArgumentParser()
    parser.add_argument("--first", type=int, default=1, help="the first step")
    parser.add_argument("--last", type=int, default=6, help="the last step")
    parser.add_argument("--seed", type=int, default=0, help="of the starting weights")
    parser.add_argument("--load", help="a portable model to go on from")
    parser.add_argument("--save", help="where to save a portable model after the last step")
    options = parser.parse_args()

    model, optimizer = build(options.seed)
    if options.load:
        sameloss.load_portable(options.load, model, optimizer, mapping=mapping)
    for step in range(options.first, options.last + 1):
        loss = update(model, optimizer, step)
        if prints:
            print(f"step {step}: loss {loss:.6f}")
    if options.save:
        sameloss.save_portable(options.save, model, optimizer, mapping=mapping)
