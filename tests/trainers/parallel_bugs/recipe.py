"""What every trainer here shares: its options, sizes, starting weights and global batches."""

import argparse

import numpy as np

VOCABULARY, WIDTH, HEAD_WIDTH, INNER, LAYERS = 80, 32, 8, 48, 2
EXPERTS, CHOSEN = 4, 2
SAMPLES, BATCH, LENGTH, IGNORED = 64, 8, 12, -100
RATE, DECAY, CLIP = 0.003, 0.1, 0.5
RANKS = 2


def read_options(layouts, models):
    """`layouts` has the classes by name. Each lists the bugs that it can be given."""
    parser = argparse.ArgumentParser()
    parser.add_argument("layout", choices=layouts)
    parser.add_argument("--model", choices=models, default="plain")
    parser.add_argument("--bug")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    if options.bug and options.bug not in layouts[options.layout].BUGS:
        parser.error(f"the layout {options.layout} has no bug {options.bug}")
    return options


def starting_weights(options):
    """Return them whole, by their names in one process. A matrix has a row for each output."""
    random, weights = np.random.default_rng([options.seed, 0]), {}

    def draw(name, *shape, mean=0.0, spread=0.1):
        weights[name] = random.normal(mean, spread, shape).astype("float32")

    def norm(name):
        draw(f"{name}.weight", WIDTH, mean=1.0)
        draw(f"{name}.bias", WIDTH)

    def mlp(name):
        if options.model == "fused":
            draw(f"{name}.gate_up.weight", 2 * INNER, WIDTH)
        else:
            draw(f"{name}.gate.weight", INNER, WIDTH)
            draw(f"{name}.up.weight", INNER, WIDTH)
        draw(f"{name}.down.weight", WIDTH, INNER)
        draw(f"{name}.down.bias", WIDTH, spread=0.02)

    draw("embed.weight", VOCABULARY, WIDTH)
    for block in (f"blocks.{n}" for n in range(LAYERS)):
        norm(f"{block}.attention_norm")
        for projection in ("query", "key", "value", "out"):
            draw(f"{block}.attention.{projection}.weight", WIDTH, WIDTH)
        norm(f"{block}.mlp_norm")
        if options.model == "experts":
            draw(f"{block}.mlp.router.weight", EXPERTS, WIDTH)
            for expert in range(EXPERTS):
                mlp(f"{block}.mlp.experts.{expert}")
        else:
            mlp(f"{block}.mlp")
    norm("norm")
    draw("head.weight", VOCABULARY, WIDTH)
    if options.model == "tied":
        weights["head.weight"] = weights["embed.weight"]
    return weights


def global_batch(seed, step, shuffling_seed):
    """Return tokens and labels. Each sample starts with a prompt, which has no labels."""
    random = np.random.default_rng([seed, 1])
    text = random.integers(VOCABULARY, size=(SAMPLES, LENGTH + 1))
    prompts = random.integers(LENGTH - 1, size=(SAMPLES, 1))
    labels = np.where(np.arange(LENGTH) < prompts, IGNORED, text[:, 1:])
    epoch, start = divmod(step * BATCH, SAMPLES)
    order = np.random.default_rng([shuffling_seed, 2, epoch]).permutation(SAMPLES)
    rows = order[start : start + BATCH]
    return text[rows, :-1], labels[rows]


def rotary_tables(start, length):
    """Return the cosines and sines for the positions from `start` on."""
    speeds = 100.0 ** -np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    angles = np.tile(np.outer(np.arange(start, start + length), speeds), 2)
    return np.cos(angles).astype("float32"), np.sin(angles).astype("float32")


def own_part(whole, shape, rank):
    """Cut a rank's part out of `whole`, along the axis where `shape` is smaller, if any."""
    for axis, size in enumerate(shape):
        if size < whole.shape[axis]:
            return np.ascontiguousarray(np.split(whole, RANKS, axis)[rank])
    return np.ascontiguousarray(whole)
