"""Hand-written training loops, one for each way to save. Every function runs on all ranks."""

import dataclasses
from pathlib import Path

import deepspeed
import fsdp_jobs
import outcomes
import recipes
import small_nets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh


class Loop:
    """`save(folder, step)` returns the path that a user would give ckptfs, and `load(path)` the steps taken so far."""

    named = False

    def __init__(self, recipe, model, lr_factor):
        self.model = model
        self.forward = self.wrap(model)
        self.optimizer = recipe.make_optimizer(model, lr_factor, self.named)
        self.scheduler = recipe.make_scheduler(self.optimizer)

    def wrap(self, model):
        return model

    def batch(self, step):
        return small_nets.batch(step, self.model.sizes.vocabulary)

    def step(self, tokens):
        loss = self.forward(tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        return loss

    def close(self):
        pass


class OneFile(Loop):
    def wrap(self, model):
        return torch.nn.parallel.DistributedDataParallel(model)

    def parts(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {key: part for key, part in parts.items() if part}

    def save(self, folder, step):
        path = folder / "checkpoint.pt"
        if dist.get_rank() == 0:
            torch.save({key: part.state_dict() for key, part in self.parts().items()} | {"step": step}, path)
        return path

    def load(self, path):
        saved = torch.load(path / "checkpoint.pt" if path.is_dir() else path)
        for key, part in self.parts().items():
            part.load_state_dict(saved[key])
        return saved["step"]


class OneFileWithNames(OneFile):
    named = True


class Dcp(Loop):
    options = StateDictOptions()

    def wrap(self, model):
        return fsdp_jobs.shard(model)

    def state(self, step):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        scheduler = {"scheduler": self.scheduler} if self.scheduler else {}
        return {"model": model, "optimizer": optimizer, **scheduler, "step": step}

    def save(self, folder, step):
        dcp.save(self.state(step), checkpoint_id=folder)
        return folder

    def load(self, path):
        state = self.state(None)
        dcp.load(state, checkpoint_id=path)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self.options)
        return state["step"]


class FlatDcp(Dcp):
    options = StateDictOptions(flatten_optimizer_state_dict=True)


class RankFiles(Loop):
    """The files of verl's FSDP2 workers: each rank saves its own DTensors, and the optimizer's ids are numbers."""

    def wrap(self, model):
        return fsdp_jobs.shard(model, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",)))

    @staticmethod
    def file(folder, part):
        return folder / f"{part}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"

    def save(self, folder, step):
        folder = folder / f"global_step_{step}" / "actor"
        folder.mkdir(parents=True, exist_ok=True)
        extra = {"lr_scheduler": self.scheduler and self.scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
        torch.save(self.model.state_dict(), self.file(folder, "model"))
        torch.save(self.optimizer.state_dict(), self.file(folder, "optim"))
        torch.save(extra, self.file(folder, "extra_state"))
        return folder

    def load(self, path):
        parts = ("model", "optim", "extra_state")
        model, optimizer, extra = (torch.load(self.file(path, part), weights_only=False) for part in parts)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        torch.set_rng_state(extra["rng"]["cpu"])
        if self.scheduler:
            self.scheduler.load_state_dict(extra["lr_scheduler"])
        return recipes.SAVED_STEP  # verl reads it from the name of a folder, which the user chooses.


class Zero(Loop):
    """The engine owns the scheduler, and loads with its default, strict options."""

    stage = None

    def __init__(self, *arguments, zero=None, settings=None):
        super().__init__(*arguments)
        # Gloo is enough, and DeepSpeed's own shared-memory collectives would have to be compiled.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        # The default buckets take gigabytes a rank.
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 10_000)
        config = {
            "train_micro_batch_size_per_gpu": small_nets.BATCH // dist.get_world_size(),
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, **buckets, **(zero or {})},
            **(settings or {}),
        }
        parts = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}
        self.engine = deepspeed.initialize(**parts, config=config)[0]

    def step(self, tokens):
        loss = self.engine(tokens)
        self.engine.backward(loss)
        self.engine.step()
        return loss

    def save(self, folder, step):
        self.engine.save_checkpoint(str(folder))
        return folder

    def load(self, path):
        loaded, _ = self.engine.load_checkpoint(str(path))
        assert loaded, f"DeepSpeed finds no checkpoint in {path}"
        return self.engine.global_steps

    def close(self):
        self.engine.destroy()


class Zero1(Zero):
    stage = 1


class Zero2(Zero):
    stage = 2


class Zero3(Zero):
    stage = 3


LAYOUTS = {
    "one-file": OneFile,
    "one-file-with-names": OneFileWithNames,
    "dcp": Dcp,
    "flat-dcp": FlatDcp,
    "rank-files": RankFiles,
    "zero1": Zero1,
    "zero2": Zero2,
    "zero3": Zero3,
}


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: recipes.Recipe
    layout: str
    seed: int = 0  # Of the initial weights and buffers. The batches are the same for every job.
    lr_factor: float = 1.0
    stop: int = recipes.STEPS
    save_in: Path | None = None
    resume: Path | None = None


def train(job, layouts=LAYOUTS):
    """The job's outcome, and the path of the checkpoint that it saved when it stopped."""
    loop = layouts[job.layout](job.recipe, job.recipe.make_model(job.seed), job.lr_factor)
    losses = {}
    for step in range(loop.load(job.resume) if job.resume else 0, job.stop):
        loss = loop.step(loop.batch(step)).detach().clone()
        dist.all_reduce(loss)
        losses[step + 1] = loss.item() / dist.get_world_size()
    path = job.save_in and loop.save(job.save_in, job.stop)
    outcome = outcomes.Outcome(losses, outcomes.whole_weights(loop.model))
    loop.close()
    return outcome, path
