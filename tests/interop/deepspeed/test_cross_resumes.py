"""A run saved by one framework on N ranks resumes in another on M ranks, straight from the mount."""

import dataclasses

import deepspeed
import forked_ranks
import fsdp_jobs
import pytest
import safetensors.torch
import small_llama
import small_nets
import torch
import torch.distributed as dist
import tree_checks
import zero_jobs
from torch.distributed.fsdp import MixedPrecisionPolicy

BEFORE, AFTER = range(3), range(3, 6)


@dataclasses.dataclass
class Zero:
    stage: int
    world_size: int
    bf16: bool = False
    config: dict = dataclasses.field(default_factory=dict)

    def start(self, model, lr, resuming):
        config = zero_jobs.zero(self.stage) | (zero_jobs.BF16 if self.bf16 else {}) | self.config
        self.engine = zero_jobs.start(
            model, small_nets.adamw(model, lr), config | (zero_jobs.UNIVERSAL if resuming else {})
        )

    def train(self, steps):
        zero_jobs.train(self.engine, steps)

    def save(self, folder):
        self.engine.save_checkpoint(folder)

    def load(self, tree):
        assert self.engine.load_checkpoint(str(tree / "export" / "universal"))[0]
        # ZeRO-3 loads no frozen weight from a universal checkpoint.
        weights = safetensors.torch.load_file(tree / "export" / "model.safetensors")
        with deepspeed.zero.GatheredParameters(list(self.engine.module.parameters()), modifier_rank=0):
            self.engine.module.load_state_dict(weights)

    def state(self):
        """As a plain optimizer would hold it: the masters are the weights."""
        states = zero_jobs.states(self.engine)
        return tree_checks.by_path({name: state.pop("fp32") for name, state in states.items()}, states)


@dataclasses.dataclass
class Fsdp:
    world_size: int
    bf16: bool = False

    def start(self, model, lr, resuming):
        self.model = fsdp_jobs.shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if self.bf16 else None))
        self.optimizer = small_nets.adamw(self.model, lr)

    def train(self, steps):
        fsdp_jobs.train(self.model, self.optimizer, steps)

    def save(self, folder):
        fsdp_jobs.save(self.model, self.optimizer, folder)

    def load(self, tree):
        view = tree / "views" / f"weights=master,skip=optim*fp32,dim0={self.world_size}"
        fsdp_jobs.load(self.model, self.optimizer, view / "export" / "dcp")

    def state(self):
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        states = {name: self.optimizer.state[weight] for name, weight in trained.items()}
        return fsdp_jobs.whole(tree_checks.by_path(trained, states))


def run_unbroken(trainer, sizes, folder):
    trainer.start(small_nets.Net(sizes), 0.01, resuming=False)
    trainer.train(BEFORE)
    trainer.save(folder)
    saved = trainer.state()
    trainer.train(AFTER)
    return saved, trainer.state()


def run_resumed(trainer, sizes, tree):
    # Other weights and another learning rate: both must come from the checkpoint.
    trainer.start(small_nets.Net(sizes, seed=1), 0.5, resuming=True)
    trainer.load(tree)
    loaded = trainer.state()
    trainer.train(AFTER)
    return loaded, trainer.state()


RESUMES = {
    "zero3x4-to-fsdp2x3": (Zero(3, 4), Fsdp(3)),
    "zero2x3-to-zero3x2": (Zero(2, 3), Zero(3, 2)),
    "fsdp2x4-to-zero2x3": (Fsdp(4), Zero(2, 3)),
    "fsdp2x2-to-zero3x3": (Fsdp(2), Zero(3, 3)),
    "bf16-zero3x4-to-fsdp2x3": (Zero(3, 4, bf16=True), Fsdp(3, bf16=True)),
    "bf16-zero2x3-to-fsdp2x2": (Zero(2, 3, bf16=True), Fsdp(2, bf16=True)),
    "bf16-zero2x3-to-zero3x2": (Zero(2, 3, bf16=True), Zero(3, 2, bf16=True)),
    "bf16-fsdp2x4-to-zero1x3": (Fsdp(4, bf16=True), Zero(1, 3, bf16=True)),
    "bf16-zero3x2-to-bf16-optimizer-x3": (Zero(3, 2, bf16=True), Zero(1, 3, True, zero_jobs.BF16_OPTIMIZER)),
}


@pytest.mark.parametrize("name", RESUMES)
def test_resume(ckptfs, tmp_path, name):
    source, target = RESUMES[name]
    sizes = small_nets.Sizes(frozen=True)
    saved, unbroken = forked_ranks.launch(source.world_size, run_unbroken, source, sizes, tmp_path)[0]
    results = forked_ranks.launch(target.world_size, run_resumed, target, sizes, ckptfs.mount(tmp_path))
    for rank, (loaded, resumed) in enumerate(results):
        tree_checks.assert_identical(loaded, saved, f"rank {rank}")
        tree_checks.assert_same_progress(resumed, unbroken, saved, tolerance=0.1 if source.bf16 else 1e-3)


def train_llama(folder, tied):
    model = small_llama.llama(tie_word_embeddings=tied)
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "assets")
    engine = zero_jobs.start(model, small_nets.adamw(model), zero_jobs.zero(3))
    batches = [small_nets.batch(step, small_llama.VOCABULARY) for step in BEFORE]
    zero_jobs.train(engine, batches, lambda tokens: engine(tokens, labels=tokens).loss)
    engine.save_checkpoint(folder / "ckpt")
    return small_llama.logits(engine)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_from_pretrained_gives_the_live_logits_of_zero_3(ckptfs, tmp_path, tied):
    live = forked_ranks.launch(3, train_llama, tmp_path, tied)[0]
    tree = ckptfs.mount(tmp_path / "ckpt", "--hf-assets", tmp_path / "assets")
    torch.testing.assert_close(small_llama.logits(small_llama.from_pretrained(tree / "export" / "hf")), live)
