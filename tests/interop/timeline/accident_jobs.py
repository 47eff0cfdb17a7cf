"""Real training runs, each healthy or with one accident: under the Trainer, under FSDP2, and in a plain loop."""

import dataclasses
import math
import random
import re
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

ACCIDENTS = ("none", "row", "rate", "shard", "frozen")
VOCABULARY, LENGTH, BATCH = 96, 16, 8


class ConvNet(nn.Module):
    """It has buffers that move, and one that does not."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 32)
        self.register_buffer("positions", torch.randn(LENGTH, 32) / 10)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(3))
        )
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, input_ids, labels):
        hidden = self.layers((self.embed(input_ids) + self.positions).transpose(1, 2))
        return {"loss": nn.functional.cross_entropy(self.head(hidden.mean(2)), labels[:, 0])}


def _llama(family="Llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def _gpt2():
    sizes = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))


MODELS = {
    "llama": _llama,
    "llama-bf16": lambda: _llama().bfloat16(),
    "qwen2": lambda: _llama("Qwen2", tie_word_embeddings=True),
    "mixtral": lambda: _llama("Mixtral", num_local_experts=4),
    "gpt2": _gpt2,
    "conv": ConvNet,
}
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=2e-3),
    "adamw-slow": lambda groups: torch.optim.AdamW(groups, lr=2e-4, betas=(0.9, 0.95)),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, lr=5e-4),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=1e-2),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=1e-2),
}
# The factor of the rate after the warm-up, from the share of those steps that is done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1,
    "stairs": lambda done: 0.1 ** int(2.5 * done),
}


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path
    seed: int
    accident: str
    model: str = "llama"
    optimizer: str = "adamw"
    schedule: str = "cosine"
    interval: int = 4
    saves: int = 9


@dataclasses.dataclass
class Truth:
    """The first row must name one of these parameters, at the save that first shows the accident."""

    names: list
    step: int
    row: int | None = None
    rank: int | None = None
    factor: float | None = None


class Accident:
    """Draws its victim, time and size from the seed, alike on all ranks."""

    def __init__(self, job, model, optimizer, scheduler):
        self.job, self.optimizer, self.scheduler = job, optimizer, scheduler
        self.weights = dict(model.named_parameters())
        self.draw = random.Random(f"{job.seed} {job.accident} {job.model}")
        self.truth = Truth([], job.interval * self.draw.randrange(4, job.saves))
        # A change of the weights may come at any time in the interval. The other accidents last for all of it.
        lasts = job.accident in ("rate", "frozen")
        self.after = self.truth.step - (job.interval if lasts else self.draw.randrange(job.interval))

    @torch.no_grad()
    def after_step(self, step):
        if step == self.after and self.job.accident != "none":
            getattr(self, f"_{self.job.accident}")()

    def _shard_of_a_matrix(self):
        """Without ranks, it is the half that one of two would hold."""
        name = self.draw.choice([name for name, weight in self.weights.items() if weight.ndim > 1])
        weight, rank = self.weights[name], self.draw.randrange(2)
        self.truth.names = [name]
        if not isinstance(weight, DTensor):
            return weight.chunk(2)[rank], rank
        self.truth.rank = rank
        return (weight.to_local() if dist.get_rank() == rank else torch.zeros_like(weight.to_local())), rank

    def _row(self):
        shard, rank = self._shard_of_a_matrix()
        row, self.truth.factor = self.draw.randrange(len(shard)), self.draw.choice([8, 30, 100])
        shard[row] *= self.truth.factor
        self.truth.row = rank * len(shard) + row

    def _shard(self):
        shard, _ = self._shard_of_a_matrix()
        self.truth.factor = self.draw.choice([0, 3, 50])
        shard.copy_(torch.randn_like(shard) * shard.std() * self.truth.factor)

    def _rate(self):
        number, self.truth.factor = self.draw.randrange(2), self.draw.choice([0.1, 5, 10, 50])
        group = self.optimizer.param_groups[number]
        group["lr"] *= self.truth.factor
        self.scheduler.base_lrs[number] *= self.truth.factor
        members = {id(weight) for weight in group["params"]}
        self.truth.names = [name for name, weight in self.weights.items() if id(weight) in members]

    def _frozen(self):
        layer = str(self.draw.randrange(2))
        self.truth.names = [name for name in self.weights if re.findall(r"\.(\d+)\.", name)[:1] == [layer]]
        frozen = [self.weights[name] for name in self.truth.names]

        def drop_gradients(*_):
            for weight in frozen:
                weight.grad = None

        self.optimizer.register_step_pre_hook(drop_gradients)


def _tokens(job, rows):
    """A Markov chain with common and rare tokens, so that there is something to learn."""
    generator = torch.Generator().manual_seed(job.seed)
    odds = torch.rand(VOCABULARY, VOCABULARY, generator=generator) ** 12 / torch.arange(1, VOCABULARY + 1)
    columns = [torch.randint(VOCABULARY // 4, (rows,), generator=generator)]
    while len(columns) < LENGTH:
        columns.append(torch.multinomial(odds[columns[-1]], 1, generator=generator)[:, 0])
    return torch.stack(columns, 1)


def _optimize(job, model):
    steps = job.interval * job.saves
    warm_up = steps * (1 + job.seed % 3) // 8
    matrices, vectors = ([w for w in model.parameters() if (w.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = OPTIMIZERS[job.optimizer]([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}])

    def factor(step):
        return step / warm_up if step < warm_up else SCHEDULES[job.schedule]((step - warm_up) / (steps - warm_up))

    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def under_trainer(job):
    torch.manual_seed(job.seed)
    model = MODELS[job.model]()
    optimizers = _optimize(job, model)
    accident = Accident(job, model, *optimizers)

    class Saboteur(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            accident.after_step(state.global_step)

    arguments = transformers.TrainingArguments(
        output_dir=str(job.folder),
        max_steps=job.interval * job.saves,
        save_steps=job.interval,
        per_device_train_batch_size=BATCH,
        logging_steps=1,
        seed=job.seed,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in _tokens(job, BATCH * arguments.max_steps)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers, callbacks=[Saboteur()])
    trainer.remove_callback(transformers.PrinterCallback)
    transformers.logging.disable_progress_bar()
    trainer.train()
    trainer.save_model()
    return accident.truth


def in_a_loop(job):
    """Saves with DCP. In a process group, which must have two ranks, it trains with FSDP2."""
    torch.manual_seed(job.seed)
    model = MODELS[job.model]()
    batches = _tokens(job, BATCH * job.interval * job.saves).split(BATCH)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        batches = [batch.chunk(2)[dist.get_rank()] for batch in batches]
    optimizer, scheduler = _optimize(job, model)
    accident = Accident(job, model, optimizer, scheduler)
    for step, batch in enumerate(batches, 1):
        loss = model(input_ids=batch, labels=batch)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accident.after_step(step)
        if step % job.interval == 0:
            weights, states = get_state_dict(model, optimizer)
            state = {"model": weights, "optimizer": states, "loss": loss.item()}
            dcp.save(state, checkpoint_id=job.folder / f"step-{step}", no_dist=not dist.is_initialized())
    return accident.truth


def each_in_a_loop(jobs):
    return [in_a_loop(job) for job in jobs]
