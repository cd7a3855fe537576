"""A Lightning script logs and saves on unequal ranks what it does with no strategy in one process."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from shardwright.lightning import Strategy
from tests.frontends.prepare.rig import programs_of
from tests.integration.loops.rig import is_split
from tests.integrations.rig import Points, check, classifier, on_ranks
from tests.sampling import sample


class Classifier(pl.LightningModule):
    """It has no `forward`."""

    def __init__(self):
        super().__init__()
        self.network, self.correct = classifier(), torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        scores = self.network(batch[0])
        self.correct.update(scores.argmax(1) == batch[1])
        self.log("correct", self.correct)
        self.log("validation loss", F.cross_entropy(scores, batch[1]))
        self.log("rows", float(len(scores)), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Recorder(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(dict(trainer.callback_metrics))

    def on_train_epoch_end(self, trainer, _):
        self.on_train_batch_end(trainer)

    @property
    def numbers(self):
        return [{name: x.item() for name, x in metrics.items()} for metrics in self.seen]


def trainer_for(run, *callbacks, **options):
    options = {"max_epochs": 2, "logger": False, "enable_model_summary": False, "enable_checkpointing": False} | options
    strategy = Strategy(**run.options) if run.ranks else "auto"
    return pl.Trainer(strategy=strategy, default_root_dir=run.folder, callbacks=list(callbacks), **options)


def fitting(run, checkpoint=None, precision="32-true"):
    model, points, recorder = Classifier(), Points(24), Recorder()
    saver = ModelCheckpoint(run.folder, "{epoch}", monitor="validation loss", save_top_k=-1)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "enable_checkpointing": True}
    trainer = trainer_for(run, recorder, saver, EarlyStopping("validation loss"), precision=precision, **options)
    trainer.fit(model, DataLoader(points, run.rows, True), DataLoader(Points(12, 1), run.rows), ckpt_path=checkpoint)
    if run.ranks:
        assert is_split(model, *trainer.optimizers) and len(points.asked) <= 48 // run.ranks
        assert not any("again" in holds for holds, _ in programs_of(model))
    saved = torch.load(run.folder / "epoch=1.ckpt")
    return recorder.numbers, dict(saved["state_dict"]), saved["optimizer_states"]


def going_back_to_the_best(run):
    saver = ModelCheckpoint(run.folder, monitor="validation loss", mode="max")
    trainer, loader = trainer_for(run, saver, enable_checkpointing=True), DataLoader(Points(14), run.rows)
    trainer.fit(Classifier(), loader, loader)
    tested = trainer.test(dataloaders=loader, ckpt_path="best", verbose=False)
    predicted = trainer.predict(Classifier.load_from_checkpoint(saver.best_model_path), loader)
    return tested, predicted, trainer.predict_loop.epoch_batch_indices


class Adversaries(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = classifier(), False
        self.layers = torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)])

    def forward(self, noise):
        return self.layers[1](self.layers[0](noise).tanh())

    def training_step(self, batch):
        fakes = self(torch.randn_like(batch[0]))
        losses = lambda: self.critic(fakes), lambda: self.critic(batch[0]) - self.critic(fakes.detach())
        for number, (optimizer, scores) in enumerate(zip(self.optimizers(), losses, strict=True)):
            optimizer.zero_grad()
            self.manual_backward(loss := F.softplus(scores()).mean())
            optimizer.step()
            self.log(f"loss {number}", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.5) for part in (self.layers, self.critic)]


def optimizing_manually(run):
    trainer_for(run, recorder := Recorder(), max_epochs=1).fit(Adversaries(), DataLoader(Points(18), run.rows))
    return recorder.numbers


@pytest.mark.parametrize("script", sample([fitting, going_back_to_the_best, optimizing_manually], [fitting]))
def test_a_script_on_unequal_ranks(ranks, tmp_path, script):
    check(ranks, script, tmp_path)


def in_mixed_precision(run):
    return [metrics["loss"] for metrics in fitting(run, None, "bf16-mixed")[0]]


@pytest.mark.slow
def test_mixed_precision(ranks, tmp_path):
    check(ranks, in_mixed_precision, tmp_path, tolerance=2e-2)


@pytest.mark.slow
def test_resuming_on_other_ranks(ranks, tmp_path):
    on_ranks(ranks, 3, fitting, tmp_path / "first")
    check(ranks, fitting, tmp_path, tmp_path / "first" / "epoch=0.ckpt", size=2)
