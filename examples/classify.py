"""Train an image classifier, with each rank loading its own rows as it would for DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/classify.py

The images are noisy stripes, and the class is their direction.
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardwright as sw

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CLASSES, SIZE = 10, 16


def stripes(count):
    labels = torch.randint(CLASSES, (count,))
    angle = labels.view(-1, 1, 1, 1) * torch.pi / CLASSES
    across = torch.arange(SIZE) * angle.cos() + torch.arange(SIZE)[:, None] * angle.sin()
    images = torch.sin(across + 2 * torch.pi * torch.rand(count, 3, 1, 1))
    return images + 1.5 * torch.randn_like(images), labels


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


@sw.parallelize(batch="local")  # the ranks' rows count as one batch, for the loss and the batch norms alike
def train_step(model, optimizer, images, labels):
    loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@sw.parallelize
@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--verify", action="store_true", help="first compare one step with eager PyTorch")
    options = parser.parse_args()

    torch.manual_seed(0)
    train, test = TensorDataset(*stripes(2000)), stripes(500)
    sampler = DistributedSampler(train, RANKS, RANK)
    loader = DataLoader(train, batch_size=32, sampler=sampler)
    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * (SIZE // 4) ** 2, CLASSES)
    model = nn.Sequential(block(3, 16), block(16, 32), *head)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, options.epochs * len(loader))

    if options.verify:
        say(sw.verify(train_step, model, optimizer, *next(iter(loader))))
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            loss = train_step(model, optimizer, images, labels)
            scheduler.step()
        model.eval()
        say(f"epoch {epoch + 1}  loss {loss:.3f}  test accuracy {accuracy(model, *test):.1%}")


def say(message):
    if RANK == 0:
        print(message, flush=True)


if __name__ == "__main__":
    main()
