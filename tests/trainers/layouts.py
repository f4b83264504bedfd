"""Torch trainers that resume in another layout, with their right verdicts."""

import shlex

from trainers.catalogue import Check

ENVIRONMENTS = dict.fromkeys(("deepspeed", "megatron"), "trainers-torch")


def command(script, layout):
    return ["python", f"tests/trainers/resharding/by_{script}.py", "{dir}", *layout.split()]


def resume(script, first, then, mistake="none", lost=(), says=()):
    """A layout is the number of ranks, and the script's words."""
    other = shlex.join(command(script, f"{then} {mistake}"))
    arguments = ["--resume-with", other, "--", *command(script, f"{first} none")]
    status = "pass" if mistake == "none" else "fail"
    name = f"{script} {first} to {then} {mistake}"
    lost = None if lost is None else list(lost)
    return Check(name, arguments, status, lost, says, environment=ENVIRONMENTS.get(script, ""))


def both(script, first, then, tensor="norm.weight"):
    lossy = resume(script, first, then, "moments", ["optimizer"], [f"{tensor} exp_avg"])
    return resume(script, first, then), lossy


CHECKS = [
    *both("fsdp2", "2", "3"),
    *both("fsdp2", "2", "2 tp"),
    *both("fsdp2", "2 bf16", "3 bf16"),
    resume("fsdp2", "2", "3", "average", ["parameters"], ["average"]),
    resume("fsdp2", "2", "3", "weight", ["parameters"], ["norm.weight"]),
    resume("fsdp2", "2", "3", "schedule", ["scheduler"]),
    resume("fsdp2", "2", "3", "decay", ["optimizer"]),
    resume("fsdp2", "2 bf16", "4 bf16", "data", ["data"], ["step 5"]),
    *both("wrapper", "2", "3 original"),
    *both("wrapper", "2 hook", "2 hook"),
    resume("wrapper", "2 hook", "2 hook", "residual", None, ["compress.residual"]),
    *both("pipeline", "2", "1 plain"),
    *both("pipeline", "2 zero_bubble", "1 zero_bubble"),
    *both("hand", "2 split", "1 split"),
    *both("hand", "1 summed", "2 summed"),
    *both("hand", "2 masters", "1 masters"),
    *both("transformers", "2 tp", "2", "model.norm.weight"),
    *both("deepspeed", "2 1", "2 2"),
    *both("deepspeed", "2 2 bf16", "3 2 bf16 universal"),
    resume("deepspeed", "2 3", "3 3 universal"),
    *both("megatron", "2 tp", "2 pp", "decoder.final_layernorm.weight"),
    *both("megatron", "2 tp", "1", "decoder.final_layernorm.weight"),
]
