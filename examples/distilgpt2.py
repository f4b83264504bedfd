"""Fine-tune distilgpt2 in a Torch pipeline, hand it over to a Paddle pipeline, and compare losses.

It needs torch, paddlepaddle and transformers. See docs/example-distilgpt2.md.
"""

import argparse
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from sameloss import Convert, Data, Layout, Load, Model, Phase, Recipe, Save, Schedule, Train
from sameloss.common.assertions import within
from sameloss.common.checkpoint import portable
from sameloss.common.checkpoint.manifest import PORTABLE, Manifest
from sameloss.common.data import Sampler
from sameloss.common.errors import UsageError, require
from sameloss.common.recording import state
from sameloss.common.spec.scenario import Case, ResumesFrom, Scenario
from sameloss.common.state.distances import MULTIPLE
from sameloss.suite.run.runner import Runner
from sameloss.suite.settings import Settings

BEFORE, AFTER = 3, 3  # steps on either side of the hand-over
LENGTH, BATCH, SAMPLES = 32, 4, 16
TOKENS = (SAMPLES + BATCH) * (LENGTH + 1)  # the sampler also holds out one batch
MAX_CHARACTERS = 100_000


def pretrained(source):
    from transformers import AutoConfig, GPT2LMHeadModel

    kind = AutoConfig.from_pretrained(source).model_type
    require(kind == "gpt2", f"{source} is a {kind} model, not a GPT-2")
    return GPT2LMHeadModel.from_pretrained(source, use_safetensors=True).eval()


def prepare(source, text_file, folder):
    """Write the tokens, and the weights as a portable checkpoint of step 0. Returns the recipe."""
    with text_file.open(encoding="utf-8-sig") as file:
        text = " ".join(file.read(MAX_CHARACTERS).split())

    from transformers import AutoTokenizer, logging

    from sameloss.torch_cases.backend.transformers_models import to_ours

    logging.disable_progress_bar()
    tokens = AutoTokenizer.from_pretrained(source)(text, verbose=False)["input_ids"]
    require(len(tokens) >= TOKENS, f"{text_file} has {len(tokens)} of the {TOKENS} tokens needed")
    np.save(folder / "tokens.npy", tokens)

    network = pretrained(source)
    sizes = network.config
    model = Model("gpt", sizes.vocab_size, sizes.n_embd, sizes.n_layer, sizes.n_head, length=LENGTH)
    data = Data(SAMPLES, BATCH, tokens=str(folder / "tokens.npy"))
    recipe = Recipe(model, data, schedule=Schedule(rate=1e-4)).without_dropout()
    theirs = {name: each.detach().float().numpy() for name, each in network.named_parameters()}
    weights = {state.parameter_key(name): each for name, each in to_ours(model, theirs).items()}
    shapes = state.tensor_shapes(recipe)

    def tensor(key):
        fresh = np.zeros(shapes[key], np.float32 if shapes[key] else np.int64)
        return weights.get(key, fresh)

    with portable.writing(folder / "pretrained") as target:
        portable.write(
            target, Manifest(PORTABLE, "torch", Layout(), recipe, 0, 0, {"step": 0}), tensor
        )
    return recipe


def in_pipelines(runner, recipe, checkpoint):
    """The losses of the whole Torch run, and of the Paddle run that takes over from its save."""
    actions = (Load(str(checkpoint), weights_only=True), Train(BEFORE), Save(), Train(AFTER))
    first = Phase(Layout(pp=2), recipe, actions, framework="torch", watch="losses")
    actions = (Convert(), Load(), Train(AFTER))
    second = Phase(Layout(pp=2), recipe, actions, first, framework="paddle", watch="losses")
    result = runner.result(Case("distilgpt2", Scenario("handover", [ResumesFrom(second, BEFORE)])))
    require(result.status != "skip", result.message)
    if result.status != "pass":
        sys.exit("\n".join([f"{result.status}: {result.message}", *result.logs.values()]))
    return [dict(zip(curve.steps, curve.losses, strict=True)) for curve in result.curves]


def in_transformers(source, recipe, dtype):
    """The same steps in one process, with Transformers' model in place of ours."""
    import torch

    network, spec = pretrained(source).to(getattr(torch, dtype)), recipe.optimizer
    matrices, vectors = ([p for p in network.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, 0.0, spec.betas, spec.epsilon, spec.weight_decay)
    sampler, losses = Sampler(recipe), []
    for done in range(BEFORE + AFTER):
        batch = sampler.next_batch()
        logits = network(torch.tensor(batch.tokens)).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels).flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
        for group in adamw.param_groups:
            group["lr"] = recipe.schedule.at(done)
        adamw.step()
        adamw.zero_grad()
        losses.append(loss.item())
    return np.array(losses)


def compare(whole, handed_over, exact, rounded):
    """The suite's rule: a multiple of the most that fp32 has moved the loss so far."""
    rounding = np.maximum(abs(exact - rounded), np.finfo(np.float32).eps * exact)
    bounds = MULTIPLE * np.maximum.accumulate(rounding)
    print(f"{'step':>4}{'float64':>12}{'Torch':>12}{'Paddle':>12}{'gap':>10}{'bound':>10}")
    gaps, agree = [], True
    for step, (truth, bound) in enumerate(zip(exact, bounds, strict=True), 1):
        agree &= within(whole[step], truth, bound)
        paddle = " " * 22
        if step > BEFORE:
            agree &= within(handed_over[step], whole[step], bound)
            gaps.append(abs(handed_over[step] - whole[step]))
            paddle = f"{handed_over[step]:12.7f}{gaps[-1]:10.1e}"
        print(f"{step:4}{truth:12.7f}{whole[step]:12.7f}{paddle}{bound:10.1e}")
    print(f"Largest gap of Paddle from Torch: {np.max(gaps):.1e}")
    print(f"Largest gap of Torch from float64: {abs(exact - list(whole.values())).max():.1e}")
    return agree


class PeakMemory(threading.Thread):
    """Of this process and its descendants together. A page that they share counts once."""

    def __init__(self):
        super().__init__(daemon=True)
        self.bytes = 0
        self.start()

    def run(self):
        me = psutil.Process()
        while True:
            with suppress(psutil.Error):
                tree = [me, *me.children(recursive=True)]
                self.bytes = max(self.bytes, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    license_file = Path(__file__).resolve().parents[1] / "LICENSE"
    parser.add_argument("--text", type=Path, default=license_file, help="a UTF-8 file to train on")
    arguments = parser.parse_args()
    started, memory = time.monotonic(), PeakMemory()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = prepare(arguments.model, arguments.text, Path(scratch))
            settings = Settings.from_environment(timeout=1800.0)
            with Runner(settings, ("torch", "paddle"), None) as runner:
                whole, handed_over = in_pipelines(runner, recipe, Path(scratch, "pretrained"))
            print(f"Hand-over: {time.monotonic() - started:.0f} s, {memory.bytes / 1e9:.1f} GB")
            exact, rounded = (
                in_transformers(arguments.model, recipe, t) for t in ("float64", "float32")
            )
    except UnicodeError:
        parser.exit(2, f"{arguments.text} is not UTF-8 text\n")
    except (UsageError, OSError, ImportError) as error:
        parser.exit(2, f"{error}\n")
    agree = compare(whole, handed_over, exact, rounded)
    print(f"In all: {time.monotonic() - started:.0f} s, peak memory {memory.bytes / 1e9:.1f} GB")
    print("The losses agree." if agree else "The losses DIFFER.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
