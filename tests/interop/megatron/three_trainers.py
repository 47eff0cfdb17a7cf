"""One run, as Megatron, torchtitan or the Trainer trains it. Each job is run once, and then remembered."""

import dataclasses
import functools
import re
from pathlib import Path

import megatron_jobs
import outcomes
import shapes
import torch
import torchtitan_jobs
import trainer_jobs
from trainer_jobs import STEPS

DISTRIBUTED = "--use-distributed-optimizer"


@dataclasses.dataclass(frozen=True)
class Job:
    trainer: str  # "megatron", "titan", or a kind of trainer_jobs.py.
    model: str
    ranks: int = 1
    flags: str = ""  # Megatron's come last, and so override the others.
    seed: int = 0
    stop: int = STEPS
    save_in: Path | None = None
    resume: Path | None = None
    is_bare: bool = False  # Megatron gets no argument about the model or the run but `flags`.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __str__(self):
        return f"{self.model}-{self.trainer}{self.ranks}"


def _in_trainer(job):
    own = trainer_jobs.Job(job.trainer, job.seed, job.stop, job.save_in, job.resume)
    outcome = trainer_jobs.train(own, functools.partial(shapes.build, job.model))
    model = shapes.build(job.model, 0)
    model.load_state_dict(outcome.weights)
    with torch.no_grad():
        return outcomes.Outcome(outcome.losses, {"logits": model(shapes.PROBE).logits})


def train(job):
    """The outcome has the logits of shapes.PROBE in place of the weights, whose names are each trainer's own."""
    return {"megatron": megatron_jobs.train, "titan": torchtitan_jobs.train}.get(job.trainer, _in_trainer)(job)


def printed_flags(done):
    """The arguments that `convert` says Megatron needs, besides --load."""
    return re.search(r'^resume with: --load "[^"]*"(.*?)(, added to .*)?$', done.stdout, re.MULTILINE)[1]


def convert_for_megatron(ckptfs, source, out, known, *options):
    """Returns the known arguments with the printed ones."""
    done = ckptfs.run("convert", source, out, "--to", "megatron", "--megatron-args", known, *options)
    return f"{known} {printed_flags(done)}"


class Runs:
    def __init__(self, ranks, folders):
        self.ranks, self.folders, self.known = ranks, folders, {}

    def run(self, job):
        return self.ranks.call(job.ranks, train, job)

    def saved(self, job, stop):
        """The outcome after so many steps, and the checkpoint."""
        if (job, stop) not in self.known:
            folder = self.folders.mktemp(job.trainer)
            outcome = self.run(job.but(stop=stop, save_in=folder))
            self.known[job, stop] = outcome, folder if job.trainer == "megatron" else next(folder.glob(f"*-{stop}"))
        return self.known[job, stop]

    def checkpoint(self, job, stop):
        return self.saved(job, stop)[1]

    def truth(self, job):
        return self.saved(job, STEPS)[0]

    def assets(self, job):
        """The options that name the model's config.json, which torchtitan does not save."""
        folder = self.folders.mktemp("assets")
        shapes.config(job.model).save_pretrained(folder)
        return ["--hf-assets", folder]
