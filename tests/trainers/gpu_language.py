"""Trains a language model as on a GPU: bf16 autocast, fused attention, fused AdamW and dropout.

Arguments: the folder, the kind of device, and any of these words. Without a GPU it is smaller.

  moments, rng, scheduler      what it fails to restore: one block's moments, the device's generator
  compile, reduce-overhead     under torch.compile
  graph                        each step replays a CUDA graph, and calls the probe
  tf32, unseeded
"""

import sys
from pathlib import Path

import torch
from language_model import LanguageModel, batch_of, loss_of

from sameloss import probe

path, kind, words = Path(sys.argv[1], "state.pt"), sys.argv[2], set(sys.argv[3:])
is_gpu, is_graph = kind == "cuda", "graph" in words
generator = torch if kind == "cpu" else torch.get_device_module(kind)
WORDS, WIDTH, DEPTH, ROWS, LENGTH = (512, 256, 3, 8, 1024) if is_gpu else (64, 64, 2, 2, 16)

if "unseeded" in words:
    torch.seed()
else:
    torch.manual_seed(0)
if "tf32" in words:
    torch.set_float32_matmul_precision("high")
model = called = LanguageModel(WORDS, WIDTH, DEPTH).to(kind)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=is_gpu and is_graph)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
if words & {"compile", "reduce-overhead"}:
    mode = "reduce-overhead" if "reduce-overhead" in words else None
    called = torch.compile(model, **({"mode": mode} if is_gpu else {"backend": "aot_eager"}))
tokens = batch_of(0, WORDS, ROWS, LENGTH).to(kind)


def train():
    optimizer.zero_grad()
    loss = loss_of(called, tokens, in_bf16="tf32" not in words)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def captured():
    """Warm up on another stream and capture a step, as Torch's manual does."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            train()
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = train()

    def replay():
        graph.replay()
        return loss

    return replay


def restore(saved):
    model.load_state_dict(saved["model"])
    if optimizer.state:  # the graph has the addresses of these tensors
        for number, parameter in enumerate(model.parameters()):
            for slot, tensor in optimizer.state[parameter].items():
                tensor.copy_(saved["optimizer"]["state"][number][slot])
    else:
        optimizer.load_state_dict(saved["optimizer"])
    for parameter in model.blocks[1].parameters() if "moments" in words else ():
        optimizer.state[parameter]["exp_avg"].zero_()
    if "scheduler" not in words:
        scheduler.load_state_dict(saved["scheduler"])
    if "rng" not in words:
        generator.set_rng_state(saved["rng"])
    return saved["step"]


one_step = captured() if is_graph and is_gpu else train
done = restore(torch.load(path, map_location="cpu")) if path.exists() else 0
for step in range(done + 1, 100):
    tokens.copy_(batch_of(step, WORDS, ROWS, LENGTH))
    loss = one_step()
    if is_graph:  # whose learning rate is fixed
        probe.step(step, loss=loss, batch=tokens)
    else:
        scheduler.step()
    print(f"step {step}: loss {loss.item():.7f}")
    if step % 4 == 0:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": step, "rng": generator.get_rng_state()}, path.with_name("new"))
        path.with_name("new").replace(path)
