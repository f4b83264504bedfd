"""How long a step takes under `sameloss check`, over a plain one, at a billion parameters.

python benchmarks/check_step.py [--profile] [--device KIND] [--python TORCHS_PYTHON]

The trainer is a language model under bf16 autocast and fused AdamW, on 8,192 tokens in a step. It
runs once alone and once under `check`. Times are the medians of 10 steps, after 4 that warm up. On
any device but `cuda` the model is tiny, and the times mean nothing. Status 77 means "cannot run".
"""

import argparse
import cProfile
import importlib.util
import json
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests" / "trainers"))
GOAL, WARM_UP, TIMED, PROFILED = 1.2, 4, 10, 3
CANNOT_RUN, NEEDED_GIB = 77, 40


class Trainer:
    def __init__(self, kind):
        import torch
        from language_model import LanguageModel

        self.torch, self.kind, self.steps, self.is_gpu = torch, kind, 0, kind == "cuda"
        self.sizes = (32_000, 8, 1024) if self.is_gpu else (64, 2, 16)
        torch.manual_seed(0)
        with torch.device(kind):
            self.model = LanguageModel(self.sizes[0], *((2048, 18) if self.is_gpu else (64, 2)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def wait(self, *_):
        if self.is_gpu:
            self.torch.cuda.synchronize()

    def peak(self):
        """The most memory in use since the last call."""
        if not self.is_gpu:
            return 0
        most = self.torch.cuda.max_memory_allocated()
        self.torch.cuda.reset_peak_memory_stats()
        return most

    def step(self, pause=int):
        """Return its time, and the peaks of memory before its update and from then on."""
        from language_model import batch_of, loss_of

        began, self.steps = time.perf_counter(), self.steps + 1
        loss = loss_of(self.model, batch_of(self.steps, *self.sizes).to(self.kind))
        pause()
        loss.backward()
        self.torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        pause()
        before = self.peak()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - began, before, self.peak()

    def profile_of_python(self):
        """It waits after each part of a step, or the hooks would seem to take those parts' time."""
        handle = self.optimizer.register_step_post_hook(self.wait)
        with cProfile.Profile() as profile:
            for _ in range(PROFILED):
                self.step(self.wait)
        handle.remove()
        rows = [
            (total, own, calls, f"{Path(file).name}:{line} {name}")
            for (file, line, name), (_, calls, own, total, _) in pstats.Stats(profile).stats.items()
            if "sameloss" in file or (file == "~" and own > PROFILED * 1e-3)
        ]
        lines = ["In a watched step, slowed by the profiler:", "total ms   own ms    calls"]
        for total, own, calls, name in sorted(rows, reverse=True)[:32]:
            times = f"{total * 1e3 / PROFILED:8.1f} {own * 1e3 / PROFILED:8.1f}"
            lines.append(f"{times} {calls // PROFILED:8}  {name[:60]}")
        return lines

    def profile_of_kernels(self):
        with self.torch.profiler.profile(record_shapes=False) as profile:
            self.step()
        kernels = [each for each in profile.key_averages() if each.device_type.name == "CUDA"]
        ours = [each for each in kernels if "long" in each.key or "Memcpy" in each.key]
        lines = ["Copies and kernels on int64 in a watched step:", "      ms    calls"]
        for each in sorted(ours, key=lambda each: -each.device_time_total)[:6]:
            lines.append(f"{each.device_time_total / 1e3:8.1f} {each.count:8}  {each.key[:110]}")
        return lines


def obstacle(kind):
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no Torch"
    import torch

    if kind != "cuda":
        return None
    if not torch.cuda.is_available():
        return "Torch sees no GPU"
    is_small = torch.cuda.get_device_properties(0).total_memory < NEEDED_GIB * 10**9
    return f"it needs a GPU of {NEEDED_GIB} GB" if is_small else None


def train(kind, result, profiles):
    if result.exists():  # `check` has started it again
        return
    if reason := obstacle(kind):
        result.write_text(json.dumps({"obstacle": reason}))
        return
    trainer = Trainer(kind)
    steps = [trainer.step() for _ in range(WARM_UP + TIMED)]
    sizes = [each.numel() for each in trainer.model.parameters()]
    device = trainer.torch.cuda.get_device_name() if trainer.is_gpu else kind
    found = {
        "about": f"{sum(sizes):.3g} parameters in {len(sizes)} tensors on {device}",
        "is_watched": "sameloss.torch_cases.backend.live.reader" in sys.modules,  # noqa: TID251
        "steps": steps,
        "profile": [],
    }
    result.write_text(json.dumps(found))
    for profile in (trainer.profile_of_python, trainer.profile_of_kernels) if profiles else ():
        found["profile"] += profile()
        result.write_text(json.dumps(found))  # each time, since a profiler may crash


def run(options, folder, watcher=()):
    """The trainer saves nothing and ends early. So `check` gives no verdict, and that is fine."""
    result = Path(folder, f"{len(watcher)}.json")
    trainer = [options.python, __file__, "--device", options.device, "--train", result]
    trainer += ["--profile"] if watcher and options.profile else []
    done = subprocess.run([*watcher, *trainer], capture_output=True, text=True, check=False)
    if not result.exists():
        sys.exit(f"The trainer did not finish its steps:\n{(done.stdout + done.stderr)[-4000:]}")
    found = json.loads(result.read_text())
    if "obstacle" in found:
        print(f"Skipped: {found['obstacle']}.")
        sys.exit(CANNOT_RUN)
    return found


def report(plain, watched):
    print(plain["about"], *watched["profile"], sep="\n")
    medians, peaks = [], []
    for name, found in (("plain", plain), ("watched", watched)):
        print(f"{name:<8}steps in ms:", *(f"{each[0] * 1e3:.0f}" for each in found["steps"]))
        times, before, after = zip(*found["steps"][WARM_UP:], strict=True)
        medians.append(statistics.median(times))
        peaks.append((max(before + after), max(after)))
    overall, in_update = ((b - a) / 2**20 for a, b in zip(*peaks, strict=True))
    print(f"Added peak memory: {overall:.0f} MiB in a step, {in_update:.0f} MiB around its update")
    print(
        f"Watched {medians[1] * 1e3:.1f} ms, plain {medians[0] * 1e3:.1f} ms: "
        f"ratio {medians[1] / medians[0]:.2f}, where the goal is {GOAL}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--profile", action="store_true", help="say where a step's time goes")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--python", default=sys.executable, help="the one that has Torch")
    parser.add_argument("--no-guard", action="store_true", help="as for `sameloss check`")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.device, options.train, options.profile)
    with tempfile.TemporaryDirectory() as folder:
        check = [sys.executable, ROOT / "scripts/run_module.py", "sameloss", "check"]
        check += ["--no-guard"] if options.no_guard else []
        check += ["--out", Path(folder, "results"), "--stop-at", "100", "--"]
        plain, watched = run(options, folder), run(options, folder, check)
    if not watched["is_watched"]:
        sys.exit("`check` did not watch the trainer.")
    return report(plain, watched)


if __name__ == "__main__":
    main()
