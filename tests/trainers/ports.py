"""The checks of a port, with their right verdicts."""

import shlex

from trainers.catalogue import Check
from trainers.port_pair import MISTAKES

PAIR, FORMS, PORTED = (
    f"tests/trainers/{name}.py" for name in ("port_pair", "port_forms", "ported")
)
BOTH, SAME = "torch._dynamo,paddle", "--same-start"


def arguments(script, original, port, *options):
    """`original` and `port` are the script's arguments on each side. A `{}` in the script's name
    stands for Torch in the original, and for Paddle in the port."""
    ours, theirs = (["python", script.format(framework)] for framework in ("torch", "paddle"))
    against = shlex.join([*theirs, *port.split()])
    return [*map(str, options), "--against", against, "--", *ours, *original.split()]


def paired(original, port, *options, steps=2):
    return arguments(PAIR, original, port, SAME, "--steps", steps, *options)


def formed(original, port, *options):
    return arguments(FORMS, f"torch {original}", f"paddle {port}", "--steps", 3, *options)


# fmt: off
ROWS = {
    **{
        mistake: (paired("torch", f"paddle {mistake}", steps=6 if "late" in mistake else 2),
                  "fail", *said)
        for mistake, said in MISTAKES.items()
    },
    "right": (paired("torch", "paddle probe", steps=11), "pass",
              "gradients (20), updates (20), buffers (2)", "1 to 11: losses, learning rates",
              "Later batches"),
    "bf16": (paired("torch bf16 micro_batches", "torch bf16 micro_batches other_order", steps=4),
             "pass", "of bfloat16", "gradients (20)"),
    "variance": (paired("torch", "paddle stock_norm"), "fail",
                 "frameworks differ here", "--ignore running_var"),
    "variance and more": (paired("torch", "paddle stock_norm adam_beta2"), "fail", "beta2 is 0.98"),
    "ignored": (paired("paddle stock_norm", "torch", "--ignore", "running_var"), "pass",
                "--ignore running_var left out", "buffers (1)"),
    "own start": (formed("chain", "chain"), "fail",
                  "starting value of `0.weight`", "add --same-start"),
    "named": (formed("renumbered", "named", SAME), "pass",
              "1 to 3: losses, batches, learning rates", "5 were paired by the order",
              "original's modules: 3."),
    "renumbered": (formed("renumbered", "sigmoid", SAME), "fail", "`2` (Tanh)", "`2` (Sigmoid)"),
    "longer": (formed("chain", "longer", SAME), "skip",
               "no tensor of the original for 3.weight, 3.bias"),
    "padded": (formed("padded", "padded", SAME), "fail", "output of `0`", "frameworks differ here"),
    "encoder": (formed("encoder", "encoder", SAME), "pass", "updates (17)"),
    "weight norm": (formed("weight_norm", "weight_norm", SAME), "pass", "updates (4)"),
    "dropout": (formed("attention_dropout", "attention_dropout", SAME), "skip",
                "`block.self_attn`", "masks cannot agree"),
    "compiled": (formed("compiled", "compiled", SAME), "pass", "The port is compiled"),
    "compiled and wrong": (formed("compiled", "sigmoid", SAME), "fail", "step 1, in the loss"),
    "small rate": (formed("fine_tuned", "fine_tuned", SAME), "pass"),
    "unfelt decay": (formed("decayed", "fine_tuned", SAME), "fail",
                     "a setting of `0.weight`: L2 penalty is 0.0001 in the original, and 0 in"),
    "unfelt decay, ignored": (formed("decayed", "fine_tuned", SAME, "--ignore", "L2 penalty"),
                              "pass"),
    "unfelt epsilon": (formed("normed", "other_epsilon", SAME), "fail",
                       "a setting of `2`: epsilon is 1e-05"),
    "no update": (formed("standing", "standing", SAME), "skip", "no update is larger"),
    "sparse": (arguments(FORMS, "torch sparse", "torch sparse", "--steps", 3), "skip",
               "training also changes 0.weight"),
    "with the probe": (arguments(PORTED, "torch", "paddle"), "pass"),
    "careless": (arguments(PORTED, "torch", "careless"), "fail", "update of `weight`"),
    "losses only": (arguments(PORTED, "torch", "paddle", "--losses-only"), "pass",
                    "rests on the losses alone"),
}
# fmt: on
CHECKS = [
    Check(f"port {name}", words, status, says=said, warm=BOTH)
    for name, (words, status, *said) in ROWS.items()
]
