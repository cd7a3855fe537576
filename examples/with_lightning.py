"""Train an image classifier with Lightning. Only `strategy=` is Shardwright's.

torchrun --nproc-per-node 2 examples/with_lightning.py

Each rank decodes only its share of every batch.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from stripes import Stripes, network
from torch.utils.data import DataLoader

from shardwright.lightning import Strategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean())

    def on_train_epoch_end(self):
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        self.print(f"epoch {self.current_epoch + 1}  loss {loss:.4f}  test accuracy {accuracy:.1%}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=1920)
parser.add_argument("--rows", type=int, default=24, help="of a batch, for each device")
parser.add_argument("--out", help="a folder for checkpoints")
options = parser.parse_args()

lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=Strategy(),
    max_epochs=options.epochs,
    default_root_dir=options.out,
    enable_checkpointing=bool(options.out),
    enable_progress_bar=False,
    logger=False,
)
train = DataLoader(Stripes(options.images), batch_size=options.rows, shuffle=True)
test = DataLoader(Stripes(options.images // 4, first=options.images), batch_size=options.rows)
trainer.fit(Classifier(), train, test)
