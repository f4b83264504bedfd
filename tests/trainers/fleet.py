"""The checks of Paddle trainers that are written for GPUs, and resume in another layout."""

import shlex

from trainers.catalogue import Check

FLEET = "tests/trainers/by_fleet.py"
LLAMA = "tests/trainers/with_libraries/by_paddleformers_llama.py"
SMALL = {FLEET: "2.norm.bias", LLAMA: "model.layers.1.input_layernorm.weight"}
LAUNCH = ["-m", "paddle.distributed.launch", "--gpus", "0,1", "--log_dir", "{dir}/log"]
LAUNCH += ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", "{port}"]


def command(script, layout, lost="none"):
    if layout == "one rank":
        return ["python", script, "{dir}", "tp", lost]
    return ["python", *LAUNCH, script, "{dir}", layout, lost]


def resuming(first, second):
    return ["--cpu-bridge", "--resume-with", shlex.join(second), "--", *first]


def change(name, script, saved, resumed):
    environment = "trainers-paddle" if script == LLAMA else ""
    for lost, ending, verdict in (
        ("none", "", ("pass", [])),
        ("moments", " without moments", ("fail", ["optimizer"], [SMALL[script]])),
    ):
        arguments = resuming(command(script, saved), command(script, resumed, lost))
        yield Check(
            f"{name} {saved} to {resumed}{ending}", arguments, *verdict, environment=environment
        )


CHECKS = [
    *change("fleet", FLEET, "tp", "pp"),
    *change("fleet", FLEET, "sharding", "tp"),
    *change("fleet", FLEET, "sharding", "one rank"),
    *change("paddleformers", LLAMA, "tp", "pp"),
    Check(
        "paddleformers tied tp to pp",
        resuming(command(LLAMA, "tp", "tied"), command(LLAMA, "pp", "tied")),
        "fail",
        ["optimizer"],
        ["The replicas of model.embed_tokens.weight moment1 differ in the resumed run"],
        environment="trainers-paddle",
    ),
]
