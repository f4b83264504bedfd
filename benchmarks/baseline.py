"""The size of a baseline, and the time of `check --baseline` over that of the trainer's own run.

python benchmarks/baseline.py [torch] [paddle] [llama] [--repeats N]

`torch` and `paddle` are the small trainers of check.py, for 11 and 40 steps of about 100 ms.
`llama` is Transformers' Llama with 30 layers and 110 million parameters, for 11 steps of 512
tokens, and runs only if it is named. Times are wall time, the least of the repeats.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from check import ENVIRONMENT, sized_batch

HERE = Path(__file__).parent
VOCABULARY = 16_000
STEPS = {"torch": (11, 40), "paddle": (11, 40), "llama": (11,)}


def train_llama(tokens, last):
    """It leaves as a kill would, with no time to tidy up."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=30, **sizes)
    config.tie_word_embeddings = True
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(last):
        batch = torch.randint(VOCABULARY, (4, tokens // 4))
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    os._exit(0)


def run(*words):
    began, words = time.monotonic(), [sys.executable, *map(str, words)]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - began


def measure(name, steps, batch, options, folder):
    def trainer(checkpoints):
        if name == "llama":
            return [__file__, "--train", batch, steps]
        return [HERE / "check.py", "--train", name, checkpoints, batch, steps]

    def check(*given):
        words = ["-m", "sameloss", "check", "--out", folder / "results", *given]
        return run(*words, "--", sys.executable, *trainer("{dir}"))

    file = folder / "baseline.json"
    recording = check("--record", file, "--steps", steps)
    print(f"{name}, {steps} steps: {file.stat().st_size:,} bytes in {recording:.0f} s", flush=True)
    rounds = [
        (run(*trainer(tempfile.mkdtemp(dir=folder))), check("--baseline", file, "--exact"))
        for _ in range(options.repeats)
    ]
    if rounds:
        alone, checked = map(min, zip(*rounds, strict=True))
        print(f"  alone {alone:.1f} s, checked {checked:.1f} s, ratio {checked / alone:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=["torch", "paddle"], help=", ".join(STEPS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--steps", type=int, nargs="+", help="in place of each trainer's own")
    parser.add_argument("--tokens", type=int, default=512, help="in each step of the Llama")
    options = parser.parse_args()
    for name in options.trainers:
        batch = options.tokens if name == "llama" else sized_batch(name)
        for steps in options.steps or STEPS[name]:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, steps, batch, options, Path(folder))


if __name__ == "__main__":
    train_llama(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["--train"] else main()
