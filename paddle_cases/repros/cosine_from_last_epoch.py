"""CosineAnnealingDecay(last_epoch=3) has another rate than a schedule that stepped that far.

Seen on Paddle 3.3.1, on CPU. Run:
python cosine_from_last_epoch.py
"""

from paddle.optimizer.lr import CosineAnnealingDecay

stepped = CosineAnnealingDecay(0.1, T_max=10)
built = CosineAnnealingDecay(0.1, T_max=10, last_epoch=3)
while stepped.last_epoch < built.last_epoch:
    stepped.step()
got, right = round(built(), 4), round(stepped(), 4)
assert got == right, f"Rate of a schedule built with last_epoch=3: {got}, expected {right}."
