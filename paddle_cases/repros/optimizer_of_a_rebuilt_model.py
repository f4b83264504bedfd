"""A model that one process builds a second time cannot load its optimizer's state.

That state is keyed by the parameters' names, which each new model numbers further.

Seen on Paddle 3.3.1, on CPU. Run:
python optimizer_of_a_rebuilt_model.py
"""

import paddle
from paddle.utils import unique_name


def job(steps, saved=None):
    model = paddle.nn.Linear(2, 1, bias_attr=False)
    adam = paddle.optimizer.Adam(parameters=model.parameters())
    if saved:
        adam.set_state_dict(saved)
    for _ in range(steps):
        model(paddle.ones([1, 2])).sum().backward()
        adam.step()
        adam.clear_grad()
    return adam.state_dict()


def moments(state):
    return [value.tolist() for key, value in state.items() if "moment1" in key]


right = moments(job(3))
with unique_name.guard():  # which numbers from 0 again
    saved = job(2)
with unique_name.guard():
    got = moments(job(1, saved))
assert got == right, f"Moments of a model that has its old names: {got}, expected {right}."
with unique_name.guard():
    got = moments(job(1, job(2)))
assert got == right, f"Moments of a model that is built a second time: {got}, expected {right}."
