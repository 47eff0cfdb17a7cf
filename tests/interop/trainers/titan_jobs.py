"""torchtitan's model, optimizer container, scheduler and checkpoint manager. Every function runs on all ranks."""

import outcomes
import titan_fixture
import torch
from torch import nn


def train(job):
    """All ranks train on the same tokens."""
    folder = job.save_in or (job.resume and job.resume.parent) or "unused"
    model, manager = titan_fixture.build(str(folder), job.seed, 0.01 * job.lr_factor)
    optimizers, progress, losses = manager.states["optimizer"], manager.states["train_state"], {}
    if job.resume:
        assert manager.load(), f"torchtitan finds no checkpoint in {folder}"
    for step in range(progress.values["step"], job.stop):
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(titan_fixture.VOCABULARY, (titan_fixture.TOKENS + 1,), generator=generator)
        optimizers.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens[:-1], torch.arange(titan_fixture.TOKENS)), tokens[1:])
        loss.backward()
        optimizers.step()
        manager.states["lr_scheduler"].step()
        progress.values["step"] += 1
        losses[step + 1] = loss.item()
    if job.save_in:
        manager.save(job.stop)
    manager.close()
    return outcomes.Outcome(losses, outcomes.whole_weights(model)), job.save_in and folder / f"step-{job.stop}"
