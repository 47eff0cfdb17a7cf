"""What a run trains and how: the part of a job that is the same in every framework."""

import dataclasses
import functools

import small_nets
from torch import optim
from torch.optim import lr_scheduler

STEPS = 9
SAVED_STEP = 4

OPTIMIZERS = {
    "adamw": functools.partial(optim.AdamW, lr=0.01, betas=(0.8, 0.95), eps=1e-6),
    "amsgrad": functools.partial(optim.Adam, lr=0.01, betas=(0.9, 0.7), eps=1e-6, amsgrad=True),
    "adamax": functools.partial(optim.Adamax, lr=0.01, eps=1e-6),
    "nadam": functools.partial(optim.NAdam, lr=0.01, eps=1e-6),
    "radam": functools.partial(optim.RAdam, lr=0.03, eps=1e-6),
    "sgd": functools.partial(optim.SGD, lr=0.05),
    "momentum": functools.partial(optim.SGD, lr=0.03, momentum=0.9),
    "nesterov": functools.partial(optim.SGD, lr=0.03, momentum=0.8, nesterov=True),
    "rmsprop": functools.partial(optim.RMSprop, lr=0.003, eps=1e-6),
    "centered-rmsprop": functools.partial(optim.RMSprop, lr=0.002, eps=1e-6, momentum=0.5, centered=True),
    "adagrad": functools.partial(optim.Adagrad, lr=0.03, lr_decay=0.1, eps=1e-6),
    "adadelta": functools.partial(optim.Adadelta, lr=1.0, eps=1e-4),
}


def _one_cycle(optimizer):
    peaks = [2 * group["lr"] for group in optimizer.param_groups]
    has_momentum = "betas" in optimizer.defaults or bool(optimizer.defaults.get("momentum"))
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=STEPS + 1, pct_start=0.6, cycle_momentum=has_momentum)


def _sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6), lr_scheduler.ExponentialLR(optimizer, 0.6)]
    return lr_scheduler.SequentialLR(optimizer, parts, milestones=[6])


# Each changes the rate after SAVED_STEP, so that a wrong position shows.
SCHEDULERS = {
    "none": lambda optimizer: None,
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 7)),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5),
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 6], gamma=0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    "one-cycle": _one_cycle,
    "sequential": _sequential,
}

# Each gives the number of a parameter's group.
GROUPINGS = {
    "one": lambda name, weight: 0,
    "matrices-first": lambda name, weight: int(weight.ndim < 2),
    "vectors-first": lambda name, weight: int(weight.ndim >= 2),
    "last-block-first": lambda name, weight: {"blocks.1": 0, "blocks.0": 1}.get(name[: len("blocks.0")], 2),
}
GROUP_OPTIONS = [(1.0, 0.1), (0.5, 0.0), (1.5, 0.03)]  # By group: a factor of the rate, and the weight decay.

# Prefixes of names.
FROZEN = [(), (), ("blocks.0.",), ("embed.",), ("blocks.0.up.", "gain")]


@dataclasses.dataclass(frozen=True)
class Recipe:
    sizes: small_nets.Sizes
    optimizer: str
    scheduler: str
    grouping: str
    frozen: tuple
    frozen_in_groups: bool  # As when an optimizer is given all of model.parameters().

    def make_model(self, seed):
        model = small_nets.Net(self.sizes, seed)
        for name, weight in model.named_parameters():
            if name.startswith(self.frozen):
                weight.requires_grad = False
        return model

    def make_optimizer(self, model, lr_factor, named):
        members = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad or self.frozen_in_groups:
                members.setdefault(GROUPINGS[self.grouping](name, weight), []).append((name, weight))
        make, groups = OPTIMIZERS[self.optimizer], []
        for number, pairs in sorted(members.items()):
            if any(weight.requires_grad for _, weight in pairs):
                factor, decay = GROUP_OPTIONS[number]
                options = {"lr": make.keywords["lr"] * factor * lr_factor, "weight_decay": decay}
                groups.append({"params": pairs if named else [weight for _, weight in pairs], **options})
        return make(groups)

    def make_scheduler(self, optimizer):
        return SCHEDULERS[self.scheduler](optimizer)


def draw(random):
    width = random.choice([4, 5, 6])
    square = random.random() < 0.4  # Then all matrices have one shape, and no shape tells them apart.
    sizes = small_nets.Sizes(
        vocabulary=width if square else random.choice([7, 12, 13]),
        width=width,
        hidden=width if square else random.choice([2, 9, 11]),
        layers=random.choice([1, 2, 3]),
        tied=random.random() < 0.5,
        frozen=random.random() < 0.5,
    )
    choices = (random.choice(list(table)) for table in (OPTIMIZERS, SCHEDULERS, GROUPINGS, FROZEN))
    return Recipe(sizes, *choices, frozen_in_groups=random.random() < 0.25)
