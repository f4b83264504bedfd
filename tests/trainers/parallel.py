"""The checks of ports in other layouts and of real language models, with their right verdicts."""

import shlex

from trainers.catalogue import PADDLE, TORCH, Check
from trainers.parallel_bugs import BUGS
from trainers.ports import SAME, arguments

LAYOUTS, MAPPING = "tests/trainers/port_layouts.py", "tests/trainers/port_qkv.toml"
LANGUAGE, ZERO = (
    f"tests/trainers/with_libraries/{n}.py" for n in ("language_pair", "port_to_zero")
)
MEGATRON = "tests/trainers/with_libraries/port_to_megatron.py"
SHARDED = "tests/trainers/port_sharded.py"
WARM = {"torch": f"{TORCH},torch.distributed.fsdp,torch.distributed.pipelining", "paddle": PADDLE}
BY_HAND = next(bug for bug in BUGS if bug.layout == "tensor-by-hand")
BOTH_RANKS = "ranks 0 and 1"


def of_bug(bug, port, *more, steps=4):
    """Return the arguments of a check of the bug's reference. `more` goes to both commands."""
    against = shlex.join([*port, *more])
    return [*bug.options, "--steps", str(steps), "--against", against, "--", *bug.reference, *more]


def twins():
    """Return one bug for each right layout, by that layout's name."""
    return {f"{bug.framework} {bug.layout} {bug.model}": bug for bug in BUGS}


def laid_out(original, port, *options, steps=3):
    return arguments(LAYOUTS, original, port, "--steps", steps, *options)


def language(name, port, status, *said, original=""):
    layout, family, *_ = port.split()
    options = [SAME, "--steps", "3", *(["--cpu-bridge"] if layout in ("tp", "pp") else [])]
    ours = ["{python}", LANGUAGE, "transformers", family, *original.split()]
    words = [*options, "--against", f"python {LANGUAGE} {port}", "--", *ours]
    return Check(f"port of {name}", words, status, says=said, environment="trainers-paddle")


def zero(port, status, *said):
    words = arguments(ZERO, "one", port, SAME, "--steps", 3)
    return Check(f"port to ZeRO {port}", words, status, says=said, environment="trainers-torch")


# fmt: off
SAID = {
    "moved-model": ("step 2, in the gradient of `head.weight`", "never averaged"),
    "sampler-seeds": ("step 1, in the batch", "rank 1 of the port"),
    "mean-of-means": ("micro-batches were weighted equally", "labels differ: 11, 18, 19, 19"),
    "untied-head": ("gradient of `embed.weight`", "Only the original ties", "never summed"),
    "stale-weights": ("update of `blocks.0.attention.query.weight`", "as it is on rank 0"),
    "unreduced-shards": ("step 1, in the gradient of `head.weight`",),
    "row-bias": ("output of `blocks.0.mlp.down`, on agreeing inputs",),
    "fused-halves": ("`blocks.0.mlp.gate_up` agrees, but the input of `blocks.0.mlp.down` does",),
    "reduced-copy": ("gradient of `norm.bias`", "never summed", "clip that is written by hand"),
    "unsummed-norms": ("gradient of `norm.bias`", f"replicas on {BOTH_RANKS} add up"),
    "unsummed-tie": ("gradient of `embed.weight`", "never summed"),
    "layer-offset": ("starting value of `blocks.1.", "in stage 1", "the original's `blocks.0."),
    "rescaled-sum": ("step 1, in the gradient of `head.weight`", "rank 1 of the port, in stage 1"),
    "local-positions": ("the input of `blocks.0.attention.out` does not", "rank 1 of the port"),
    "context-scale": ("Each gradient is 2.0 times the original's",),
    "expert-scale": ("gradient of `blocks.1.mlp.experts.3.", "2.0 times", "rank 1 of the port"),
    "partial-router": ("gradient of `blocks.1.mlp.router.weight`", "never summed"),
    "stage-clip": ("clipped differently", "the clip used one rank's norm"),
    "replicas-in-norm": ("clipped differently", "to a norm of 0.5", "to a norm of 0.472"),
    "bf16-reduction": ("Only the port computes or reduces in bfloat16",),
}
MISSED = ("bf16-reduction",)  # FSDP's policy declares the type, so it sets the bounds
ROWS = {
    "ddp": (laid_out("one", "ddp other_seed", SAME), "pass", "gradients (17), updates (17)"),
    "ddp sum": (laid_out("one", "ddp sum"), "fail", "Each gradient is 2.0 times", "has 2 ranks"),
    "ddp sum, clipped": (laid_out("one clip", "ddp clip sum"), "fail", "Each gradient is 2.0"),
    "ddp epsilon": (laid_out("one", "ddp epsilon"), "fail", "output of `2.norm`",
                    "epsilon is 1e-05"),
    "ddp same batch": (laid_out("one", "ddp same_batch"), "fail", "have the same samples"),
    "ddp rounded": (laid_out("one", "ddp rounded"), "fail", "the size of bfloat16's rounding"),
    "ddp means": (laid_out("one tokens", "ddp tokens"), "fail", "the ranks were weighted equally"),
    "ddp counted": (laid_out("one tokens", "counted tokens", steps=6), "pass",
                    "Losses were not compared", "Step 6 was compared"),
    "ddp counted, late": (laid_out("one tokens", "counted tokens late_decay", steps=9), "fail",
                          "step 8, in the weights", "`0.table.weight`"),
    "into fsdp": (laid_out("one", "fsdp other_seed", SAME), "pass", "updates (17)"),
    "out of fsdp": (laid_out("fsdp other_seed", "one", SAME), "pass", "updates (17)"),
    "fsdp1 and tp": (laid_out("fsdp1 other_seed", "tp", SAME), "pass", "updates (17)"),
    "fsdp own norm": (laid_out("one clip", "fsdp clip_by_hand"), "fail", "used one rank's norm"),
    "clip by hand": (laid_out("one clip", "ddp clip_by_hand"), "pass", "updates (17)"),
    "tp": (laid_out("one", "tp_dp"), "pass", "gradients (17), updates (17)"),
    "out of tp": (laid_out("tp", "one"), "pass", "gradients (23), updates (23)"),
    "out of tp, same start": (laid_out("tp other_seed", "one", SAME), "pass", "updates (23)"),
    "tp unsummed": (laid_out("one", "tp unsummed"), "fail", "output of `2`",
                    "`2.down` is right once it is summed"),
    "tp same shard": (laid_out("one", "tp same_shard"), "fail", "starting value of `2.up.",
                      "only 50% of it"),
    "flat shards": (laid_out("one", "flat"), "skip", "reduced gradients went unseen"),
    "stages": (laid_out("one", "stages"), "pass", "gradients (17), updates (17)"),
    "out of stages": (laid_out("stages other_seed", "one", SAME), "pass", "updates (17)"),
    "fused": (laid_out("one", "one fused unusual"), "pass", "gradients (17), updates (17)"),
    "split": (laid_out("one fused unusual", "ddp"), "pass", "gradients (15), updates (15)"),
    "fused, guessed": (laid_out("one", "one fused other_seed", SAME), "pass", "grouping by head"),
    "fused, unknown": (laid_out("one", "one fused unusual other_seed", SAME), "skip", "--mapping"),
    "fused, mapped": (laid_out("one", "one fused unusual other_seed", SAME, "--mapping", MAPPING),
                      "pass", "updates (17)"),
    "wrong mapping": (laid_out("one", "one", "--mapping", MAPPING), "error",
                      "the rule for {layer}.qkv.weight applies to no tensor"),
    "formula": (laid_out("one", "one formula"), "fail", "the optimizers' formulas differ"),
    "late mask": (laid_out("one", "one late_mask", steps=9), "fail",
                  "step 7, in the output of `0.padding`, on agreeing inputs"),
    "late mask on ranks": (laid_out("one", "fsdp late_mask", steps=9), "fail",
                           "step 7, in the output of `0.padding`"),
    "late update": (laid_out("one", "one late_decay", steps=9), "fail",
                    "step 6, in the weights", "`0.table.weight`"),
    "evaluation": (laid_out("one eval", "fsdp eval", steps=5), "pass", "evaluation after step 4"),
    "wrong evaluation": (laid_out("one eval", "ddp eval eval_scale", steps=5), "fail",
                         "evaluation after step 4, in the output of `4`", "2.0 times"),
    "one evaluation": (laid_out("one eval", "one", steps=5), "pass", "only the original makes"),
}
ROPE = "in the output of `model.rotary_emb`, on agreeing inputs"
LIBRARIES = [
    language("Llama to TP", "tp Llama", "pass", "gradients (21), updates (21)"),
    language("Llama to a pipeline", "pp Llama", "pass", "gradients (21), updates (21)"),
    language("Llama's theta to a pipeline", "pp Llama --theta 500000", "fail", ROPE,
             "rank 0 of the port, in stage 0", original="--theta 500000"),
    language("ERNIE to TP", "tp Ernie4_5", "pass", "gradients (21), updates (21)"),
    zero("2 decay", "fail", "update of `0.bias`", "weight decay is 0 in the original"),
    Check("port to Megatron's layouts", arguments(MEGATRON, "2 1 1", "4 2 2", SAME, "--steps", 3),
          "pass", says=["updates (51)"], environment="trainers-torch"),
    zero("3", "pass", "gradients (6), updates (6)"),
]
# fmt: on
CHECKS = [
    *(
        Check(
            f"port with {b.id}",
            of_bug(b, b.port),
            "pass" if b.id in MISSED else "fail",
            says=SAID[b.id],
            warm=WARM[b.framework],
        )
        for b in BUGS
    ),
    *(
        Check(f"port in {name}", of_bug(bug, bug.twin), "pass", warm=WARM[bug.framework])
        for name, bug in twins().items()
    ),
    Check(
        "port in bf16",
        of_bug(BY_HAND, BY_HAND.twin, "--bf16"),
        "pass",
        says=["of bfloat16"],
        warm=WARM["torch"],
    ),
    *(
        Check(f"port layout {name}", words, status, says=said, warm=WARM["torch"])
        for name, (words, status, *said) in ROWS.items()
    ),
    *(
        Check(
            f"port into sharding {level}",
            arguments(SHARDED, "one", level, SAME, "--cpu-bridge", "--steps", 3),
            "pass",
            says=["gradients (6), updates (6)"],
            warm=PADDLE,
        )
        for level in ("os_g", "p_g_os")
    ),
    *LIBRARIES,
]
