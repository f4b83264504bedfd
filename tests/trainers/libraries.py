"""The checks of the examples and of other people's trainers, with their right verdicts."""

import shlex

from trainers.catalogue import PADDLE, TORCH, Check

TRANSFORMERS = "transformers.trainer,transformers.models.gpt2.modeling_gpt2"
WARM = {
    "torch_plain": TORCH,
    "paddle_plain": PADDLE,
    "paddle_fit": PADDLE,
    "accelerate_loop": "accelerate,torch._dynamo",
    "transformers_trainer": TRANSFORMERS,
    "lightning_trainer": "lightning",
}
SAME = ["bit for bit, in steps 5 to 11"]


def torchrun(ranks, script):
    launcher = ["python", "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, "--standalone", "--local-addr", "127.0.0.1", script, "{dir}"]


def example(name, script, status="pass", lost=(), says=SAME, options=(), edits=None):
    arguments = [*options, "--", "python", f"examples/trainers/{script}.py", "{dir}"]
    return Check(name, arguments, status, list(lost), says, WARM[script], edits=edits or {})


def library(name, command, status, lost, said, options=()):
    environment = "trainers-paddle" if "paddle" in name else "trainers-torch"
    return Check(name, [*options, "--", *command], status, lost, [said], environment=environment)


def by(name):
    return f"tests/trainers/with_libraries/by_{name}.py"


DDP = "examples/trainers/torch_ddp.py"
ON_ONE_RANK = ["--resume-with", shlex.join(torchrun(1, DDP)), "--", *torchrun(2, DDP)]
AGAINST_ONE_RANK = [
    "--steps",
    "3",
    "--against",
    shlex.join(torchrun(1, DDP)),
    "--",
    *torchrun(2, DDP),
]
FLEET = ["python", "-m", "paddle.distributed.launch", "--nproc_per_node", "2", "--log_dir", "{dir}"]
FLEET += ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", "{port}"]
TRL, PADDLEFORMERS = (["python", by(name), "{dir}"] for name in ("trl", "paddleformers"))
TITAN, DEEPSPEED = torchrun(1, by("torchtitan")), torchrun(2, by("deepspeed"))
IMPORT = "import sys\n", "import sys\nfrom sameloss import probe\n"

# fmt: off
CHECKS = [
    *(example(f"example {script}", script) for script in WARM),
    example("transformers with the callback", "transformers_trainer", edits=dict([
        IMPORT,
        ("train_dataset=texts", "train_dataset=texts, callbacks=[probe.transformers_callback()]"),
    ])),
    example("lightning with the callback", "lightning_trainer", edits=dict([
        IMPORT, ("callbacks=[", "callbacks=[probe.lightning_callback(), "),
    ])),
    Check("fleet pipeline", ["--", *FLEET, "examples/trainers/paddle_pipeline.py", "{dir}"],
          "pass", [], SAME),
    Check("ddp on three ranks", ["--", *torchrun(3, DDP)], "pass", [], ["Nothing was lost"]),
    Check("ddp on fewer ranks", ON_ONE_RANK, "pass", [],
          ["Compared at the resume, as whole tensors: data, parameters"]),
    Check("ddp on fewer ranks, by losses", ["--losses-only", *ON_ONE_RANK], "pass", [],
          ["No tensor was compared", "1.5e-05 of the loss, 128 times float32's epsilon"]),
    Check("ddp against one rank", AGAINST_ONE_RANK, "pass", [], ["gradients ("]),

    # The rows of "In training libraries" in docs/findings.md.
    example("transformers killed", "transformers_trainer", "fail", [], ["status 1"],
            ["--kill-during-save"]),
    example("lightning's max_steps", "lightning_trainer", "fail", ["rng", "data", "gradients"],
            ["at step 5"], edits={"max_epochs=EPOCHS": "max_steps=STEPS"}),
    example("lightning's generators", "lightning_trainer", "fail", ["rng", "data"], ["at step 5"],
            edits={'torch.set_rng_state(checkpoint["rng"])': "pass"}),
    example("lightning in an epoch", "lightning_trainer", "fail", ["data", "rng"], ["at step 6"],
            edits={"save_last=True": "save_last=True, every_n_train_steps=5",
                   "shuffle=True": "shuffle=False"}),
    example("fit's shuffling", "paddle_fit", "fail", ["data"], ["at step 5"],
            edits={"sampler.set_epoch(done + epoch)": "pass"}),

    library("trl", TRL, "pass", [], "an epoch's end (before step 8)"),
    library("trl without its generators", [*TRL, "rng"], "fail", ["rng"], "Torch's generator"),
    library("deepspeed 2", [*DEEPSPEED, "2"], "pass", [], "bit for bit"),
    # It pads its shards with whatever was in memory, so later steps may count as noisy.
    library("deepspeed 3", [*DEEPSPEED, "3"], "pass", [], "Compared at the resume"),
    library("deepspeed without its optimizer", [*DEEPSPEED, "1", "optimizer"], "fail",
            ["optimizer"], "at the resume"),
    library("torchtitan", TITAN, "pass", [], "optimizer (20)"),
    library("torchtitan without its optimizer", [*TITAN, "optimizer"], "fail", ["optimizer"],
            "resume"),
    library("paddleformers in an epoch", PADDLEFORMERS, "pass", [], "Not covered: an epoch's end"),
    library("paddleformers past an epoch", PADDLEFORMERS, "fail", ["rng"], "at step 15",
            ["--thorough"]),
]
# fmt: on
