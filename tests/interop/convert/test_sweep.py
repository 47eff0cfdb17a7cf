"""Random runs, each converted for a random job. Each must resume like the unbroken run, or be refused with a cause.

CKPTFS_SWEEP_DRAWS is the number of draws, and CKPTFS_SWEEP_SEED the seed of the first.
"""

import collections
import dataclasses
import os
import random
import re

import loop_jobs
import outcomes
import pytest
import recipes
from recipes import SAVED_STEP

FIRST_SEED = int(os.environ.get("CKPTFS_SWEEP_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CKPTFS_SWEEP_DRAWS", "6")))

# The new job starts from other weights and another rate, so that whatever survives of its template shows.
NEW_JOB = {"seed": 1, "lr_factor": 0.3}


@dataclasses.dataclass(frozen=True)
class Side:
    layout: str
    world_size: int


@dataclasses.dataclass(frozen=True)
class Draw:
    recipe: recipes.Recipe
    source: Side
    target: Side
    template_step: int


def trains_alike(recipe, side):
    """Whether the framework itself trains and resumes this recipe as plain PyTorch does."""
    # ZeRO replaces an Adagrad with a new one, and after a load the scheduler steers only the old one.
    return not (side.layout.startswith("zero") and recipe.optimizer == "adagrad" and recipe.scheduler != "none")


def draw(seed):
    chance = random.Random(seed)
    while True:
        recipe = recipes.draw(chance)
        sides = [Side(chance.choice(list(loop_jobs.LAYOUTS)), chance.randint(1, 3)) for _ in range(2)]
        if all(trains_alike(recipe, side) for side in sides):
            return Draw(recipe, *sides, template_step=chance.randint(0, 1))


class Run:
    """The jobs of one draw."""

    def __init__(self, ranks, folder, seed):
        self.ranks, self.folder, self.draw = ranks, folder, draw(seed)
        print(self.draw)
        self.truth = self.train(Side("one-file", 1))

    def call(self, side, **options):
        job = loop_jobs.Job(self.draw.recipe, side.layout, **options)
        return self.ranks.call(side.world_size, loop_jobs.train, job)

    def train(self, side, **options):
        return self.call(side, **options)[0]

    def save(self, name, side, step, **options):
        (self.folder / name).mkdir()
        return self.call(side, stop=step, save_in=self.folder / name, **options)[1]

    def assert_resumes(self, side, checkpoint):
        outcomes.assert_continues(self.train(side, resume=checkpoint, **NEW_JOB), self.truth, SAVED_STEP)


@pytest.fixture(scope="module")
def verdicts():
    """By seed: the cause of the refusal, or None for a draw that resumed."""
    return {}


@pytest.mark.parametrize("seed", SEEDS)
def test_draw(ckptfs, ranks, tmp_path, verdicts, seed):
    run = Run(ranks, tmp_path, seed)
    source = run.save("source", run.draw.source, SAVED_STEP)
    template = run.save("template", run.draw.target, run.draw.template_step, **NEW_JOB)
    out = tmp_path / f"out{template.suffix}"
    done = ckptfs.run("convert", source, out, "--like", template, status=None)
    print(done.stdout, done.stderr)
    if done.returncode == 0:
        run.assert_resumes(run.draw.target, out)
        verdicts[seed] = None
    else:
        assert done.returncode == 2
        assert done.stderr.strip(), "a refusal gives its cause"
        assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "template"], "a refusal leaves nothing"
        message = done.stderr.replace(str(source), "SRC").replace(str(template), "TEMPLATE").replace(str(out), "OUT")
        verdicts[seed] = re.sub(r"\b\d+\b", "N", message.strip().splitlines()[0])


def test_some_draws_resume(verdicts, capsys):
    causes = collections.defaultdict(list)
    for seed, cause in verdicts.items():
        causes[cause].append(seed)
    resumed = causes.pop(None, [])
    with capsys.disabled():
        refused, failed = len(verdicts) - len(resumed), len(SEEDS) - len(verdicts)
        print(f"\nOf {len(SEEDS)} draws, {len(resumed)} resumed, {refused} were refused and {failed} failed.")
        for cause, seeds in sorted(causes.items(), key=lambda item: -len(item[1])):
            print(f"{len(seeds):4}  {cause}\n      seeds: {' '.join(map(str, seeds))}")
    assert resumed


@pytest.mark.parametrize("seed", SEEDS)
def test_control(ranks, tmp_path, seed):
    """Without ckptfs, each side continues its own checkpoint like the unbroken run. So the draw is a fair one."""
    run = Run(ranks, tmp_path, seed)
    for name, side in {"source": run.draw.source, "target": run.draw.target}.items():
        run.assert_resumes(side, run.save(name, side, SAVED_STEP))
    run.save("template", run.draw.target, run.draw.template_step, **NEW_JOB)
