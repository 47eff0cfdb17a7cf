"""A training script whose `late` layers get their first gradient only after the checkpoint is saved."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

BEFORE, AFTER = range(2), range(2, 5)


class Net(nn.Module):
    def __init__(self, matrices_only=False):
        super().__init__()
        self.early = nn.Linear(5, 7, bias=not matrices_only)
        self.late = nn.Linear(7, 7, bias=not matrices_only)
        self.head = nn.Linear(7, 3, bias=not matrices_only)
        self.late_mixer = nn.Linear(3, 3, bias=False) if matrices_only else nn.Bilinear(3, 3, 3)

    def forward(self, x, late):
        x = self.early(x).tanh()
        if not late:
            return self.head(x)
        x = self.head(x + self.late(x))
        return self.late_mixer(x, x) if isinstance(self.late_mixer, nn.Bilinear) else self.late_mixer(x)


def two_groups(model, **second):
    """Each has an early and a late layer, so a value taken from the wrong group shows."""
    return [
        {"params": [*model.early.parameters(), *model.late.parameters()]},
        {"params": [*model.head.parameters(), *model.late_mixer.parameters()], "lr": 0.03, **second},
    ]


def train(model, optimizer, steps, rank=0):
    dtype = next(model.parameters()).dtype
    for step in steps:
        x = torch.randn(6, 5, generator=torch.Generator().manual_seed(100 * step + rank)).to(dtype)
        optimizer.zero_grad()
        model(x, late=step not in BEFORE).square().mean().backward()
        if isinstance(optimizer, torch.optim.SparseAdam):
            for parameter in model.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse()
        optimizer.step()
    optimizer.zero_grad()


def save(model, optimizer, folder, flattened=False):
    weights, optim = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flattened))
    dcp.save({"model": weights, "optimizer": optim}, checkpoint_id=folder)


def load(model, optimizer, folder, flattened=False):
    if isinstance(optimizer, torch.optim.SparseAdam):
        train(model, optimizer, AFTER)  # get_state_dict makes the state with dense gradients, which this one refuses
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    weights, optim = get_state_dict(model, optimizer, options=options)
    state = {"model": weights, "optimizer": optim}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )


def live_values(model, optimizer):
    """{path in the tree: value}"""
    values = {}
    for name, parameter in model.named_parameters():
        values[f"model/{name}"] = parameter.detach()
        values |= {f"optim/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return values


def bits(value):
    """Equal only for equal bits: -0.0 is not 0.0, and the int 0 is not a tensor."""
    if not torch.is_tensor(value):
        return type(value), value
    return value.dtype, value.shape, value.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def snapshot(model, optimizer):
    options = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return {path: bits(value) for path, value in live_values(model, optimizer).items()} | {"groups": options}
