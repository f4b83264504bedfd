"""Adam's powers of beta underflow, and after that its state does not tell how many steps it made.

The bias correction is 1 by then, so no update changes, and this script passes.

Seen on Paddle 3.3.1, on CPU. Run:
python adam_forgets_a_large_step_count.py
"""

import paddle

weight = paddle.create_parameter([1], "float32")
adam = paddle.optimizer.Adam(beta1=0.9, beta2=0.95, parameters=[weight])
weight.sum().backward()


def powers_after(more_steps):
    for _ in range(more_steps):
        adam.step()
    return [value.item() for key, value in adam.state_dict().items() if "_pow_" in key]


early, late, later = powers_after(1000), powers_after(1100), powers_after(100)
assert early != late, f"Powers of beta after 1,000 steps: {early}, expected others than {late}."
assert later == late, f"Powers of beta after 2,200 steps: {later}, expected {late}, as after 2,100."
