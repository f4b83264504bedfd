"""Fine-tunes Transformers' ResNet from microsoft/resnet-50. paddle_resnet.py is its port."""

import shared
import torch
from transformers import ResNetForImageClassification


def build(seed=0):
    torch.manual_seed(seed)
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
    return model, torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9, weight_decay=1e-4)


def update(model, optimizer, step):
    images, labels = map(torch.tensor, shared.images(step))
    loss = torch.nn.functional.cross_entropy(model(images).logits, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


if __name__ == "__main__":
    shared.main(build, update)
