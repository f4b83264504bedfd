"""`paddle.Model.fit`, which resumes exactly at an epoch's end.

`fit` counts its epochs from 0 again, in its files' names and in its shuffling. So a callback saves,
and tells the sampler the true epoch.

sameloss check -- python examples/trainers/paddle_fit.py {dir}
"""

import sys
from pathlib import Path

import paddle
from paddle import nn

EPOCHS = 25
folder = Path(sys.argv[1])


class Checkpoints(paddle.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        sampler.set_epoch(done + epoch)

    def on_epoch_end(self, epoch, logs=None):
        self.model.save(str(folder / "draft/model"))
        (folder / "draft").rename(folder / f"epoch-{done + epoch + 1}")


paddle.seed(0)
samples = paddle.io.TensorDataset([paddle.randn([32, 16]), paddle.randn([32, 1])])
sampler = paddle.io.DistributedBatchSampler(samples, batch_size=8, shuffle=True)
loader = paddle.io.DataLoader(samples, batch_sampler=sampler)
network = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 100)
model = paddle.Model(network)
model.prepare(paddle.optimizer.AdamW(scheduler, parameters=network.parameters()), nn.MSELoss())

done = max((int(path.name.removeprefix("epoch-")) for path in folder.glob("epoch-*")), default=0)
if done:
    model.load(str(folder / f"epoch-{done}/model"))
model.fit(loader, epochs=EPOCHS - done, verbose=0, callbacks=[Checkpoints()])
