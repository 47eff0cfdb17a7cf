"""Plain loops that save and load with the real code of ColossalAI and verl. Every function runs on all ranks."""

import functools
import sys
from unittest import mock

import loop_jobs
import recipes
import torch
import transformers


def stand_in_for(*packages):
    """These are imported on the way to the checkpoint code, which does not use them."""
    for name in packages:
        sys.modules.setdefault(name, mock.MagicMock(Optimizer2State=torch.optim.Optimizer))


def stand_in_for_a_gpu():
    """ColossalAI's CPU accelerator refuses streams, which order nothing on a CPU, and its ZeRO checks the name."""
    from colossalai.accelerator import get_accelerator

    accelerator = get_accelerator()
    for method in ("synchronize", "Stream", "stream", "current_stream"):
        setattr(accelerator, method, mock.MagicMock())
    accelerator._name = "cuda"


class Colossal(loop_jobs.Loop):
    def __init__(self, plugin, is_sharded, *arguments):
        super().__init__(*arguments)
        stand_in_for("galore_torch", "bitsandbytes.optim.optimizer")
        # ColossalAI decorates a few functions with this, which torch no longer has.
        with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
            from colossalai.booster import Booster
            from colossalai.booster import plugin as plugins
        stand_in_for_a_gpu()
        name, options = plugin
        self.booster, self.is_sharded = Booster(plugin=getattr(plugins, name)(**options)), is_sharded
        self.forward, self.optimizer, _, _, self.scheduler = self.booster.boost(
            self.model, self.optimizer, lr_scheduler=self.scheduler
        )

    def step(self, tokens):
        loss = self.forward(tokens)
        self.booster.backward(loss, self.optimizer)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss

    def paths(self, folder):
        names = ("modeling", "optimizer") if self.is_sharded else ("model.pt", "optimizer.pt")
        return [str(folder / name) for name in (*names, "lr_scheduler.pt")]

    def save(self, folder, step):
        model, optimizer, scheduler = self.paths(folder)
        # The size is in MiB, and gives several shards.
        options = {"shard": True, "size_per_shard": 0.001} if self.is_sharded else {}
        self.booster.save_model(self.forward, model, **options)
        self.booster.save_optimizer(self.optimizer, optimizer, **options)
        self.booster.save_lr_scheduler(self.scheduler, scheduler)
        torch.distributed.barrier()
        return folder

    def load(self, path):
        model, optimizer, scheduler = self.paths(path)
        self.booster.load_model(self.forward, model)
        self.booster.load_optimizer(self.optimizer, optimizer)
        self.booster.load_lr_scheduler(self.scheduler, scheduler)
        return self.scheduler.last_epoch


class Verl(loop_jobs.RankFiles):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        stand_in_for("verl.workers.engine")
        from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

        self.model.config, self.model.can_generate = transformers.PretrainedConfig(), lambda: False
        self.manager = FSDPCheckpointManager(self.model, self.optimizer, self.scheduler)

    def save(self, folder, step):
        folder = folder / f"global_step_{step}" / "actor"
        self.manager.save_checkpoint(str(folder), global_step=step)
        return folder

    def load(self, path):
        self.manager.load_checkpoint(str(path))
        return recipes.SAVED_STEP  # verl reads it from the name of a folder, which the user chooses.


DDP = "TorchDDPPlugin", {}
ZERO = "LowLevelZeroPlugin", {"stage": 1, "precision": "fp32", "overlap_communication": False}
LAYOUTS = loop_jobs.LAYOUTS | {
    "colossal-ddp": functools.partial(Colossal, DDP, False),
    "colossal-ddp-sharded": functools.partial(Colossal, DDP, True),
    "colossal-zero": functools.partial(Colossal, ZERO, False),
    "colossal-zero-sharded": functools.partial(Colossal, ZERO, True),
    "verl": Verl,
}


def train(job):
    return loop_jobs.train(job, LAYOUTS)
