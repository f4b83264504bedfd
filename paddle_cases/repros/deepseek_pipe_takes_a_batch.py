"""The loss of DeepseekV3ForCausalLMPipe takes labels[0], so it raises on two or more sequences.

It expects a tuple. The Trainer passes a plain tensor unless the batch has a loss_mask too.

Its import needs PaddleFleet, for which its case has a stand-in.
Seen on paddleformers 1.2.0, on CPU. Run:
python deepseek_pipe_takes_a_batch.py
"""

import paddle
from paddleformers.transformers.deepseek_v3 import modeling as deepseek

loss = deepseek.DeepseekV3PretrainingCriterionPipe(deepseek.DeepseekV3Config())
logits, labels = paddle.zeros([2, 3, 4]), paddle.zeros([2, 3], "int64")
for given in ((labels,), labels):
    got = round(loss(logits, given).item(), 4)
    assert got == 1.3863, f"The loss of 4 equal logits: {got}, expected 1.3863."
