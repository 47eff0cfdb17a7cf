"""Models and batches that every framework and world size can train alike."""

import dataclasses

import torch
import torch.distributed as dist
from torch import nn

# Every world size up to 4 divides it, so the mean gradient does not depend on the world size.
BATCH = 12
LENGTH = 4


@dataclasses.dataclass(frozen=True)
class Sizes:
    """By default, 4 ranks cut no axis evenly, and some get nothing of `width` or of `gain`."""

    vocabulary: int = 13
    width: int = 6
    hidden: int = 11
    layers: int = 2
    tied: bool = True
    frozen: bool = True  # Adds a frozen parameter and a buffer.


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, sizes, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.sizes = sizes
        self.gain = nn.Parameter(1 + torch.rand(1))
        self.embed = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes.width, sizes.hidden) for _ in range(sizes.layers))
        self.head = nn.Linear(sizes.width, sizes.vocabulary)
        if sizes.tied:
            self.head.weight = self.embed.weight
        if sizes.frozen:
            self.position = nn.Parameter(torch.randn(LENGTH, sizes.width), requires_grad=False)
            self.register_buffer("shift", torch.randn(sizes.width))

    def forward(self, tokens):
        """The loss."""
        x = self.embed(tokens) * self.gain
        if self.sizes.frozen:
            x = x + self.position + self.shift.to(x.dtype)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


class Bag(nn.Module):
    """Parameters of any names and shapes: stands in for a fixture's model. Its loss pulls them to seeded targets."""

    def __init__(self, weights, trainable):
        super().__init__()
        for name, weight in weights.items():
            *parents, leaf = name.split(".")
            module = self
            for parent in parents:
                if not hasattr(module, parent):
                    module.add_module(parent, nn.Module())
                module = getattr(module, parent)
            module.register_parameter(leaf, nn.Parameter(weight.clone(), requires_grad=name in trainable))

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        return sum(
            (weight - torch.randn(weight.shape, generator=generator)).square().sum() for weight in self.parameters()
        )


def batch(step, vocabulary=Sizes.vocabulary, part=None):
    """Part (i, n) of a step's tokens; by default, this rank's."""
    i, n = part or (dist.get_rank(), dist.get_world_size())
    return torch.randint(vocabulary, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step)).chunk(n)[i]


def adamw(model, lr=0.01):
    """Two groups, as most recipes have: no decay for vectors."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trainable if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in trainable if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr)
