"""A Lightning trainer that resumes exactly.

Lightning saves neither the random state nor a plain DataLoader's place in an epoch. So this module
saves the random state itself, and checkpoints are taken at the end of an epoch. It counts
epochs: under `max_steps`, Lightning 2.6 resumes with a stray epoch of one batch.

sameloss check -- python examples/trainers/lightning_trainer.py {dir}
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, STEPS = 25, 100
folder = Path(sys.argv[1])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rng"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["rng"])


lightning.seed_everything(0)
samples = TensorDataset(torch.randn(32, 16), torch.randn(32, 1))
trainer = lightning.Trainer(
    max_epochs=EPOCHS,
    accumulate_grad_batches=2,
    callbacks=[ModelCheckpoint(folder, save_last=True)],
    accelerator="cpu",
    logger=False,
)
last = folder / "last.ckpt"
loader = DataLoader(samples, batch_size=4, shuffle=True)
trainer.fit(Regression(), loader, ckpt_path=last if last.exists() else None)
