"""The checks of a resume, with their right verdicts."""

import shlex

from trainers.catalogue import PADDLE, TORCH, Check

STATEFUL = ["python", "tests/trainers/stateful.py", "{dir}"]


def resume_with(quirks):
    return (
        f"--resume-with {shlex.quote(shlex.join([*STATEFUL, 'flag', 'resume', *quirks.split()]))}"
    )


# The trainer's quirks, the options, the status, what was lost, and a part of what it says.
STATE = [
    ("", "", "pass", [], "Not covered: an epoch's end"),
    ("mid_window", "", "pass", [], "gradients (4)"),
    ("cache", "", "pass", [], "positions (non-persistent buffer) differs"),
    ("python", "", "skip", [], "Python's generator differs, which the training draws from"),
    ("python", "--ignore rng/Python", "pass", [], "--ignore rng/Python left out"),
    ("best", "", "skip", [], "a saved value differs (place.3 in step-8"),
    ("epochs", "", "skip", [], "a saved counter differs (epochs in step-8"),
    ("shadow in_logs", "", "fail", ["extra"], "in logs/step-8"),
    ("background", "", "pass", [], "bit for bit"),
    ("autocast shrunk unsaved_damping", "", "fail", [], "Look for other state"),
    ("autocast other_sums shadow", "", "fail", ["extra"], "shadow.last"),
    ("in_place progress", "--kill-during-save", "fail", [], "just after step-0 was emptied"),
    ("two_renames", "--kill-during-save", "fail", ["parameters"], "weights was renamed into place"),
    ("shadow", "", "fail", ["extra"], "shadow.last in step-8, saved after step 8"),
    ("shadow", "--ignore shadow", "pass", [], "--ignore shadow left out step-"),
    ("shadow", "--ignore shade*", "fail", ["extra"], "--ignore shade* matches no name"),
    ("shadow probe extra", "--steps 7", "fail", ["extra"], "kept.last differs"),
    ("probe extra", "", "pass", [], "extra (1)"),
    ("average", "--steps 7", "fail", ["parameters"], "average: first.weight"),
    ("unsaved_load", "", "fail", ["parameters"], "load (non-persistent buffer) differs at the"),
    ("eval", "", "fail", ["mode"], "The mode is eval at the resume, expected train"),
    ("frozen", "", "fail", ["mode"], "frozen parameters is first.bias at the resume"),
    ("mid_window gradients", "", "fail", ["gradients"], "accumulated gradient of first.weight"),
    ("mid_window gradients probe", "", "fail", ["gradients"], "missing at the resume"),
    ("half_moments", "", "fail", ["optimizer"], "exp_avg and 3 more differ at the resume"),
    ("half_moments", "--rtol 0.01", "fail", ["optimizer"], "differ at the resume"),
    ("noise", "", "fail", ["rng"], "The generator `augment.noise` differs at the resume"),
    ("noise probe", "", "fail", ["rng"], "`augment.noise`"),
    ("shuffle", "", "skip", [], "the generator `shuffle` differs"),
    ("shuffle", "--thorough", "fail", ["rng"], "the batch of step 15 was drawn with it"),
    ("eval half_moments average", "", "fail", ["mode", "parameters", "optimizer"], "mode."),
    ("half_moments average", "", "fail", ["optimizer", "parameters"], "average: "),
    ("text_order", "--stop-at 13", "pass", [], "A newer one was passed over: step-12"),
    # Rounding is a pass, but a small gap in the loss does not make it rounding.
    ("other_sums", "", "pass", [], "Nothing was lost: the state is identical at the resume"),
    ("other_sums shadow", "", "fail", ["extra"], "shadow.last"),
    ("other_sums shadow probe extra", "--steps 7", "fail", ["extra"], "by more than rounding"),
    ("other_sums average", "", "fail", ["parameters"], "average: "),
    ("slow damped unsaved_damping", "", "fail", [], "Look for other state"),
    ("flag", resume_with(""), "pass", [], "bit for bit"),
    ("flag", resume_with("other_sums"), "pass", [], "Nothing was lost"),
    ("flag", resume_with("average"), "fail", ["parameters"], "average: "),
    ("flag probe", resume_with("probe half_moments"), "fail", ["optimizer"], "at the resume"),
    ("flag", "", "skip", [], "give the command with that option as --resume-with"),
    ("", "--thorough", "pass", [], "Covered: an epoch's end (before step 15), a later save"),
    ("in_place", "--kill-during-save", "fail", [], "just after step-0 was emptied"),
    ("deletes_first", "--kill-during-save", "fail", [], "The restart started over"),
    ("deletes_first probe", "--kill-during-save", "fail", [], "just after step-4 was deleted"),
    ("", "--kill-during-save --steps 8", "skip", [], "no kill could be made in a save"),
    ("", "--thorough --steps 8", "skip", [], "no kill could be made in a save"),
    ("average", "--losses-only", "pass", [], "No tensor was compared"),
    ("noise", "--losses-only", "fail", ["rng"], "at step 5: loss"),
    ("on_term", "--signal TERM", "pass", [], "in steps 7 to 11"),
    ("on_term half_moments", "--signal sigterm", "fail", ["optimizer"], "Resumed at step 7"),
    ("on_term", "", "skip", [], "no step followed a save"),
    ("", "--signal TERM", "pass", [], "It saved nothing on SIGTERM"),
]
SILENT = [
    ("best", "", "pass", [], "a later save (step 8"),
    ("best forgets", "", "fail", ["extra"], "Only the resumed run writes best.pt after step 8"),
    ("best forgets", "--ignore best.*", "pass", [], "--ignore best.* left out"),
    ("best noisy", "", "pass", [], "Nothing was lost"),
    ("best noisy forgets", "", "skip", [], "only the resumed run writes best.pt"),
    ("best evaluates_first", "", "pass", [], "bit for bit"),
    ("best evaluates_first forgets", "", "fail", ["extra"], "writes best.pt after step 4"),
    ("best rotates forgets", "", "fail", ["extra"], "The resumed run deletes best.pt"),
    ("other_interval", "", "skip", [], "only the resumed run writes last.pt after step"),
    ("augments", "", "pass", [], "bit for bit"),
    ("augments forgets", "", "skip", [], "Python's generator differs, which the training draws"),
    ("augments unseeded", "", "pass", [], "bit for bit"),
    ("augments unseeded forgets", "", "skip", [], "Python's generator differs at the resume"),
    ("unseeded forgets", "", "pass", [], "bit for bit"),
    ("shuffles forgets", "", "skip", [], "NumPy's generator differs"),
    ("shuffles_first forgets", "", "skip", [], "NumPy's generator differs"),
    ("loader forgets", "", "pass", [], "Torch's generator differs"),
    ("spare forgets", "", "skip", [], "frozen parameters is spare"),
    ("thresholds forgets", "", "skip", [], "thresholds (non-persistent buffer) differs"),
    ("setting forgets", "", "skip", [], "the optimizer's configuration differs"),
    ("raw", "", "pass", [], "bit for bit"),
    ("raw forgets", "", "skip", [], "a file that sameloss cannot read differs"),
    ("raw rare_saves forgets", "--stop-at 9", "skip", [], "saved after step 16"),
]
NOISES = ("atomics", "atomics float32", "tuned", "unseeded", "unseeded atomics sampled")
NOISY = [
    *((noise, "", "pass", [], "Compared at the resume") for noise in NOISES),
    *(
        (f"{noise} {mistake}", "", "fail", [cause], said)
        for noise in NOISES[:-1]
        for mistake, cause, said in [
            ("moments", "optimizer", "norm.bias exp_avg differs at the resume"),
            ("rng", "rng", "Torch's generator differs at the resume"),
            ("schedule", "scheduler", "last_epoch is 0 at the resume, expected 4"),
            ("shadow", "extra", "shadow in last.pt"),
        ]
    ),
    ("atomics boost", "", "fail", [], "Look for other state"),
    ("unseeded sampled rng", "", "fail", ["rng"], "the batch of step 5 was drawn with it"),
    ("entropy", "", "skip", [], "no generator in sight"),
    ("atomics", "--stop-at 6 --stop-at 10", "pass", [], "2 resumes in a row"),
    ("unseeded", "--kill-during-save", "pass", [], "a kill during a save (points tried"),
    ("unseeded", "--signal TERM", "pass", [], "no loss after the resume was compared"),
    ("unseeded moments", "--signal TERM", "fail", ["optimizer"], "norm.bias exp_avg"),
    ("atomics rng", "--signal TERM", "fail", ["rng"], "Torch's generator"),
    ("staged", "", "pass", [], "bit for bit"),
    ("live", "", "fail", ["parameters", "optimizer"], "the weights with which step 6 began"),
    ("nested", "", "fail", ["scheduler"], "scheduler.after.optimizer"),
    # With no --stop-at, the saves place the stop and the last step.
    ("seldom", "", "pass", [], "in steps 91 to 181"),
    ("seldom atomics moments", "", "fail", ["optimizer"], "Resumed at step 91"),
    ("seldom atomics", "", "pass", [], "and noise follows"),
    ("short", "", "pass", [], "in steps 3 to 4"),
    ("short", "--stop-at 3 --kill-during-save", "skip", [], "no kill could be made"),
    ("never", "--steps 9", "skip", [], "No save to {dir} came in steps 1 to 9"),
    ("never short", "", "skip", [], "The training ended after steps 1 to 4"),
    ("unseeded flag", "", "skip", [], "began again from step 1, although {dir} held last.pt"),
    ("seldom", "--stop-at 6", "skip", [], "had saved nothing to {dir} by step 6"),
]
# The mistake, its cause, and the first step that it spoils. It saves at step 4 and stops at 6.
MISTAKES = [
    ("no_model", "parameters", 5),
    ("head_left_out", "parameters", 5),
    ("weights_in_half_precision", "parameters", 5),
    ("norm_statistics_left_out", "parameters", 5),
    ("no_optimizer", "optimizer", 5),
    ("first_moment_zeroed", "optimizer", 5),
    ("adam_count_reset", "optimizer", 5),
    ("optimizer_lost_the_second_time", "optimizer", 9),
    ("no_scheduler", "scheduler", 5),
    ("scheduler_stepped_again", "scheduler", 5),
    ("no_framework_rng", "rng", 5),
    ("rng_drawn_from_after_loading", "rng", 5),
    ("no_numpy_rng", "rng", 5),
    ("no_python_rng", "rng", 5),
    ("data_starts_over", "data", 5),
    ("data_one_batch_behind", "data", 5),
    ("next_epoch_shuffled_otherwise", "data", 7),
    ("step_repeated", "data", 4),
    ("steps_skipped", "data", 8),
]
# Each lost kind looks like the first step's, and so could mislead the search for the resumed step.
WITHOUT_PROBE = {
    "none": [],
    "no_model": ["parameters"],
    "weights_in_half_precision": ["parameters"],
    "weights_only": ["optimizer", "scheduler"],
    "optimizer_lost_the_second_time": ["optimizer"],
    "no_scheduler": ["scheduler"],
    "no_framework_rng": ["rng"],
    "data_starts_over": ["data"],
    "data_one_batch_behind": ["data"],
}
STYLES = ("gan", "two_optimizers", "lbfgs", "recomputed", "noisy", "fsdp", "compiled")
STYLES += ("encoded", "vmapped", "dry_run")


def of_table(script, rows):
    for quirks, options, status, lost, said in rows:
        shown = options.replace(shlex.join(STATEFUL).replace("'", "'\"'\"'"), "")
        name = " ".join(f"{script} {quirks} {shown}".replace("'", " ").split())
        command = ["python", f"tests/trainers/{script}.py", "{dir}", *quirks.split()]
        yield Check(name, [*shlex.split(options), "--", *command], status, lost, [said], TORCH)


def mistaken(framework, mistake, channel, status, lost, *said):
    """Mistakes in a trainer of either framework, watched through the probe or the hooks."""
    stops = ["--stop-at", "6"]
    if "second" in mistake or mistake == "none":
        stops += ["--stop-at", "10"]
    command = ["python", "tests/trainers/mistaken.py", framework, mistake, "{dir}", channel]
    warm = {"torch": TORCH, "paddle": PADDLE}[framework]
    return Check(
        f"{framework} {channel} {mistake}", [*stops, "--", *command], status, lost, said, warm
    )


def mistakes(framework):
    scaler = ["scaler"] if framework == "torch" else []  # Paddle turns its scaler off on a CPU
    for mistake, cause, step in MISTAKES:
        yield mistaken(framework, mistake, "probe", "fail", [cause], f"at step {step}")
    yield mistaken(framework, "none", "probe", "pass", [], "bit for bit")
    yield mistaken(framework, "none_but_a_generator_for_logging", "probe", "skip", [], "Python's")
    yield mistaken(framework, "weights_only", "probe", "fail", [*scaler, "optimizer", "scheduler"])
    for mistake, lost in WITHOUT_PROBE.items():
        lost = [*scaler, *lost] if mistake == "weights_only" else lost
        said = (
            f"Resumed at step {9 if 'second' in mistake else 5}"
            if lost
            else "in steps 5 to 15 and steps 9 to 15"
        )
        yield mistaken(framework, mistake, "hooks", "fail" if lost else "pass", lost, said)
    for channel in ("probe", "hooks") if scaler else ():
        yield mistaken(framework, "no_scaler", channel, "fail", scaler)


def loop(words, status, lost, *said):
    """A loop of another shape than the usual one."""
    command = ["python", "tests/trainers/unusual.py", "{dir}", *words.split()]
    warm = f"{TORCH},torch._inductor.compile_fx,torch.distributed.fsdp"
    return Check(f"loop {words}", ["--", *command], status, lost, said, warm)


def loops():
    for style in STYLES:
        is_noisy = style == "noisy"
        yield loop(style, "pass", [], "at the resume: data, parameters" if is_noisy else "")
        said = "missing at the resume" if is_noisy else ""
        yield loop(f"{style} forgets", "fail", ["optimizer"], said)
    yield loop("compiled_step", "pass", [])
    yield loop("by_hand", "error", [], "no step that the hooks", "probe.step(step, loss=loss)")


CHECKS = [
    *of_table("stateful", STATE),
    *of_table("silent", SILENT),
    *of_table("noisy", NOISY),
    *mistakes("torch"),
    *mistakes("paddle"),
    *loops(),
]
