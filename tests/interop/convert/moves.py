"""Moves one run from a layout to another: saves it, converts it like a template, and trains on."""

import functools

import loop_jobs
import outcomes
from recipes import SAVED_STEP

# The template and the job that resumes start from other weights and another rate, so that whatever survives shows.
TEMPLATE, RESUMING = {"seed": 1, "lr_factor": 0.3}, {"seed": 2, "lr_factor": 0.3}


class Mover:
    """A side is (layout, world size). Each checkpoint and each unbroken run is made once."""

    def __init__(self, ranks, tmp_path_factory, train, recipe):
        self.ranks, self.folders, self.train, self.recipe = ranks, tmp_path_factory, train, recipe
        self.save, self.truth = functools.cache(self._save), functools.cache(self.run)

    def call(self, side, **options):
        return self.ranks.call(side[1], self.train, loop_jobs.Job(self.recipe, side[0], **options))

    def run(self, side, **options):
        return self.call(side, **options)[0]

    def _save(self, side, step, **options):
        return self.call(side, stop=step, save_in=self.folders.mktemp(f"{side[0]}-at{step}-"), **options)[1]

    def convert(self, ckptfs, source, target, template_step):
        template = self.save(target, template_step, **TEMPLATE)
        out = self.folders.mktemp("converted") / f"out{template.suffix}"
        print(ckptfs.run("convert", self.save(source, SAVED_STEP), out, "--like", template))
        return out

    def assert_moves(self, ckptfs, source, target, template_step):
        out = self.convert(ckptfs, source, target, template_step)
        outcomes.assert_continues(self.run(target, resume=out, **RESUMING), self.truth(source), SAVED_STEP)
        return out
