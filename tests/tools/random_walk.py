"""A run of DCP checkpoints whose weights walk at random, as trained ones roughly do. It needs no framework."""

import math
import random

from forge import T, adamw_group, dcp

SHAPES = {"up.weight": (16, 16), "down.weight": (16, 16), "norm.bias": (64,)}
RANKS = 4


def walk(folder, accident, saves=range(10, 90, 10), frozen=None, constants=(), spoil=None):
    """Group 0 has the matrices, and group 1 the vectors.

    accident(step, weights, rates) is called before each step. `frozen` gives the last step at which a weight moves.
    `constants` are the names of buffers. `spoil` is (step, name, factor) for the start of one saved exp_avg_sq.
    """
    draw = random.Random(1)
    shapes = {f"layers.{layer}.{name}": shape for layer in range(4) for name, shape in SHAPES.items()}
    weights = {name: [draw.gauss(0, 1) for _ in range(math.prod(shape))] for name, shape in shapes.items()}
    groups = [[name for name, shape in shapes.items() if len(shape) == axes] for axes in (2, 1)]
    rates = [1, 1]

    def tensor(name, values):
        return T(shapes[name], values, ways=RANKS)

    def states(name, step):
        squares = [draw.uniform(1, 2) for _ in weights[name]]
        if spoil and spoil[:2] == (step, name):
            squares[:40] = [square * spoil[2] for square in squares[:40]]
        means = [draw.gauss(0, 0.3) for _ in weights[name]]
        return {"step": T([], [step]), "exp_avg": tensor(name, means), "exp_avg_sq": tensor(name, squares)}

    for step in range(1, max(saves) + 1):
        accident(step, weights, rates)
        for names, rate in zip(groups, rates, strict=True):
            for name in names:
                if step <= (frozen or {}).get(name, step):
                    weights[name] = [value + draw.gauss(0, 0.01 * rate) for value in weights[name]]
        if step in saves:
            model = {name: tensor(name, values) for name, values in weights.items()} | dict.fromkeys(constants, T([8]))
            options = [adamw_group(names, lr=rate) for names, rate in zip(groups, rates, strict=True)]
            optim = {"state": {name: states(name, step) for name in shapes}, "param_groups": options}
            dcp(f"{folder}/step-{step}", {"model": model, "optim": optim, "loss": 100 / step})
