"""The real Lightning Trainer under DDP, with its ModelCheckpoint."""

import os
import tempfile
from unittest import mock

import lightning
import loop_jobs
import outcomes
import small_nets
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

BATCHES_IN_EPOCH = 6


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model, self.losses = job, job.recipe.make_model(job.seed), {}

    def configure_optimizers(self):
        optimizer = self.job.recipe.make_optimizer(self.model, self.job.lr_factor, named=False)
        return [optimizer], [{"scheduler": self.job.recipe.make_scheduler(optimizer), "interval": "step"}]

    def on_train_start(self):
        if self.job.stop == 0:
            self.trainer.save_checkpoint(self.job.save_in / "step=0.ckpt")

    def training_step(self, *_):
        loss = self.model(small_nets.batch(self.global_step))
        total = loss.detach().clone()
        dist.all_reduce(total)
        self.losses[self.global_step + 1] = total.item() / dist.get_world_size()
        return loss


def train(job):
    if job.layout != "lightning":
        return loop_jobs.train(job)
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as scratch:
        module = Module(job)
        saver = ModelCheckpoint(job.save_in or scratch, "{step}", every_n_train_steps=1)
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=dist.get_world_size(),
            max_steps=max(job.stop, 1),
            callbacks=[saver],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(
            module, torch.utils.data.DataLoader(range(BATCHES_IN_EPOCH * dist.get_world_size())), ckpt_path=job.resume
        )
        dist.barrier()
        path = job.save_in and job.save_in / f"step={job.stop}.ckpt"
        return outcomes.Outcome(module.losses, outcomes.whole_weights(module.model)), path
