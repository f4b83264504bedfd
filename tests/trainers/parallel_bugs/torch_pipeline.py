"""A pipeline of two stages in Torch, which accumulates over two calls of its schedule."""

import torch
from recipe import CLIP, RANKS
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch_collectives import clip_by_global_norm, summed
from torch_model import OneProcess, count, summed_loss

CALLS, MICRO_BATCHES = 2, 2


class Pipeline(OneProcess):
    BUGS = ("rescaled-sum", "stage-clip")

    def build(self):
        model = super().build()
        del model.blocks[str(1 - self.rank)]
        if self.rank == 0:
            model.norm = model.head = None
        else:
            model.embed = None
        stage = PipelineStage(model, self.rank, RANKS, torch.device("cpu"))
        divides = self.bug == "rescaled-sum"
        self.factor = MICRO_BATCHES if divides else 1  # to make up for one such division
        self.schedule = Schedule1F1B(stage, MICRO_BATCHES, self.loss, scale_grads=divides)
        return model

    def loss(self, logits, labels):
        return summed_loss(logits, labels) / self.label_count * self.factor

    def backward(self, tokens, labels):
        self.label_count, total = count(labels), torch.zeros(())
        for some_tokens, some_labels in zip(tokens.chunk(CALLS), labels.chunk(CALLS), strict=True):
            if self.rank == 0:
                self.schedule.step(some_tokens)
            else:
                losses = []
                self.schedule.step(target=some_labels, losses=losses)
                total += sum(losses).detach() / self.factor
        return summed(total).item()

    def clip(self):
        if self.bug == "stage-clip":
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        else:
            clip_by_global_norm([parameter.grad for parameter in self.model.parameters()], [])
