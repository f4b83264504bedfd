"""Trains paddle.vision's resnet50, the port of torch_resnet.py. Its own start is random."""

import paddle
import shared

BLOCK = "resnet.encoder.stages.{s-1}.layers.{b}"
MAPPING = {
    "conv1.{p}": "resnet.embedder.embedder.convolution.{p}",
    "bn1.{p}": "resnet.embedder.embedder.normalization.{p}",
    "layer{s}.{b}.conv{i}.{p}": BLOCK + ".layer.{i-1}.convolution.{p}",
    "layer{s}.{b}.bn{i}.{p}": BLOCK + ".layer.{i-1}.normalization.{p}",
    "layer{s}.{b}.downsample.0.{p}": BLOCK + ".shortcut.convolution.{p}",
    "layer{s}.{b}.downsample.1.{p}": BLOCK + ".shortcut.normalization.{p}",
    "fc.{p}": "classifier.1.{p}",
}


def build(seed=0):
    paddle.seed(seed)
    model = paddle.vision.models.resnet50()
    return model, paddle.optimizer.Momentum(1e-6, 0.9, model.parameters(), weight_decay=1e-4)


def update(model, optimizer, step):
    images, labels = map(paddle.to_tensor, shared.images(step))
    loss = paddle.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


if __name__ == "__main__":
    shared.main(build, update, MAPPING)
