"""What a job ends with, and whether that is what an unbroken run ends with."""

import dataclasses

import deepspeed
import torch
from torch.distributed.tensor import DTensor

TOLERANCE = 1e-4


@dataclasses.dataclass
class Outcome:
    losses: dict  # By step, counted from 1: the mean over the global batch.
    weights: dict


@torch.no_grad()
def whole_weights(model):
    """The state dict, gathered from FSDP2's or ZeRO-3's shards. All ranks call this."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        state = model.state_dict()
        return {
            name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in state.items()
        }


def loss_error(outcome, truth):
    return torch.tensor([loss - truth.losses[step] for step, loss in outcome.losses.items()]).abs().max().item()


def assert_continues(outcome, truth, after):
    """The job took just the steps that follow `after`, with the losses of the truth, and ended with its weights."""
    expected = {step: loss for step, loss in truth.losses.items() if step > after}
    assert list(outcome.losses) == list(expected), f"trained steps {list(outcome.losses)}, not {list(expected)}"
    assert loss_error(outcome, truth) <= TOLERANCE, f"losses {outcome.losses}, not {expected}"
    torch.testing.assert_close(outcome.weights, truth.weights, rtol=0, atol=TOLERANCE)
