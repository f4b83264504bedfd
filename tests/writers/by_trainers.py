"""Transformers' Trainer and `save_pretrained`, accelerate and Lightning."""

import accelerate
import lightning
import safetensors.torch
import torch
import transformers
from in_torch import load
from loaded import OUT, loaded_files, note

STATE = ["weights", "optimizer", "scheduler", "generators"]
SIZES = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
TOKENS = torch.arange(64).reshape(8, 8) % 20


def weights(folder):
    parts = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {"": {name: tensor for part in parts for name, tensor in part.items()}}


model = transformers.GPT2LMHeadModel(SIZES)
count = model.num_parameters()
arguments = transformers.TrainingArguments(
    OUT / "trainer", max_steps=10, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
)
samples = [{"input_ids": row, "labels": row} for row in TOKENS]
transformers.Trainer(model, arguments, train_dataset=samples).train()
folder = OUT / "trainer/checkpoint-10"
parts = weights(folder) | loaded_files(folder, load, "*.pt", "*.pth")
facts = {"writer": "Transformers' Trainer", "last": "trainer_state.json"}
note("trainer/checkpoint-10", parts, step=10, parameters=count, state=STATE, **facts)

model.bfloat16().save_pretrained(OUT / "pretrained", max_shard_size=2000)
index = "model.safetensors.index.json"
note("pretrained", weights(OUT / "pretrained"), parameters=count, state=["weights"], last=index)

accelerator, model = accelerate.Accelerator(cpu=True), transformers.GPT2LMHeadModel(SIZES)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
accelerator.backward(model(TOKENS, labels=TOKENS).loss)
optimizer.step()
accelerator.save_state(folder := OUT / "accelerate")
parts = weights(folder) | loaded_files(folder, load, "*.bin", "*.pkl")
facts = {"writer": "accelerate", "last": "random_states_0.pkl"}
note("accelerate", parts, step=1, parameters=count, state=STATE, **facts)


class Module(lightning.LightningModule):
    def __init__(self, width=3, out=OUT):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, width)

    def training_step(self, batch):
        return self.layer(batch.float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9)


saver = lightning.pytorch.callbacks.ModelCheckpoint(OUT / "lightning", save_top_k=-1)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=11, callbacks=saver, logger=False)
trainer.fit(Module(), torch.utils.data.DataLoader(TOKENS, 4))
name = "lightning/epoch=10-step=22.ckpt"
note(name, {"": load(OUT / name)}, step=22, parameters=27, state=["weights", "optimizer"])
