"""The images and the network that several examples share. An image is noisy stripes, and its class their direction."""

import torch
from torch import nn

CLASSES, SIZE = 10, 16


class Stripes(torch.utils.data.Dataset):
    """Makes each image when it is asked for, as a real dataset decodes a file. The ranks share that work."""

    def __init__(self, count, first=0):
        self.numbers = range(first, first + count)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.numbers[index])
        label = torch.randint(CLASSES, (), generator=generator)
        angle = label * torch.pi / CLASSES
        across = torch.arange(SIZE) * angle.cos() + torch.arange(SIZE)[:, None] * angle.sin()
        image = torch.sin(across + 2 * torch.pi * torch.rand(3, 1, 1, generator=generator))
        return image + 1.5 * torch.randn(image.shape, generator=generator), label


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def network():
    return nn.Sequential(block(3, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, CLASSES))
