"""Under to_static, dropout inside the tracker's rng_state() draws from the global generator.

Seen on Paddle 3.3.1, on CPU. Run:
python compiled_dropout_uses_the_tracker.py
"""

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


def drop(x):
    with get_rng_state_tracker().rng_state("own"):
        return paddle.nn.functional.dropout(x, 0.5)


compiled = paddle.jit.to_static(drop, backend=None, full_graph=True)
for what, run in (("eager", drop), ("compiled", compiled)):
    masks = []
    for global_seed in (1, 2):
        get_rng_state_tracker().reset()
        get_rng_state_tracker().add("own", 3)
        paddle.seed(global_seed)
        masks.append(run(paddle.ones([64])).tolist())
    same = masks[0] == masks[1]
    assert same, f"The tracker's seed alone decides the mask, {what}: {same}, expected True."
