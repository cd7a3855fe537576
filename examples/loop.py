"""Train an image classifier in a plain loop. Each rank decodes only its share of every batch.

torchrun --nproc-per-node 2 examples/loop.py
"""

import argparse
import os

import torch
import torch.nn.functional as F
from stripes import Stripes, network
from torch.utils.data import DataLoader

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=1920)
parser.add_argument("--rows", type=int, default=48, help="of a batch, on all devices together")
options = parser.parse_args()

torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
loader = DataLoader(Stripes(options.images), batch_size=options.rows, shuffle=True)

model, optimizer = sw.prepare(model, optimizer)
loader = sw.share_loading(loader)

for epoch in range(options.epochs):
    losses = []
    for images, labels in loader:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if os.environ.get("RANK", "0") == "0":
        print(f"epoch {epoch + 1}  loss {sum(losses) / len(losses):.4f}")
