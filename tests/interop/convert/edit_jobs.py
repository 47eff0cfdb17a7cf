"""Surgery on the live model, optimizer and scheduler of a Trainer's run. None of this uses ckptfs."""

import copy
import functools
from unittest import mock

import small_llama
import torch
import trainer_jobs
import transformers
from torch.nn.parallel import DistributedDataParallel


def model(seed, **options):
    config = small_llama.llama(initializer_range=0.2).config
    config.update({"num_hidden_layers": 3, "tie_word_embeddings": False, **options})
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config)


def model_of(folder, seed, frozen=None):
    """The new job's model, of which only the edited config.json tells."""
    torch.manual_seed(seed)
    # Where the file is absent, from_pretrained would give the defaults, which are those of a model of 27 GB.
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_json_file(folder / "config.json"))
    if frozen:
        made.get_parameter(frozen).requires_grad_(False)
    return made


class Wrapped(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.backbone = model(seed)

    def forward(self, input_ids, labels):
        return self.backbone(input_ids=input_ids, labels=labels)


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 5


class Live:
    """What a researcher has in hand. After the surgery, `regroup` lists the parameters as a new Trainer would."""

    def __init__(self, model, optimizer, scheduler):
        self.model, self.layers, self.scheduler = model, model.model.layers, scheduler
        self.groups, self.state = optimizer.param_groups, optimizer.state

    def regroup(self):
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.groups[0]["params"] = [each for each in trained if each.ndim > 1]
        self.groups[1]["params"] = [each for each in trained if each.ndim == 1]
        self.model.config.num_hidden_layers = len(self.layers)
        for number, layer in enumerate(self.layers):
            layer.self_attn.layer_idx = number

    def resize(self, module, axis, size):
        def resized(tensor, fill):
            rows = fill(tensor.mean(axis, keepdim=True)).repeat_interleave(max(size - tensor.shape[axis], 0), axis)
            return torch.cat([tensor, rows], axis).narrow(axis, 0, size).contiguous()

        old = module.weight
        new = torch.nn.Parameter(resized(old.data, torch.clone))
        state = self.state[new] = self.state.pop(old)
        state["exp_avg"] = resized(state["exp_avg"], torch.zeros_like)
        state["exp_avg_sq"] = resized(state["exp_avg_sq"], torch.clone)
        for each in self.model.modules():
            if getattr(each, "weight", None) is old:
                each.weight = new

    def copy_layer(self, source, place):
        layer = copy.deepcopy(self.layers[source])
        for old, new in zip(self.layers[source].parameters(), layer.parameters(), strict=True):
            self.state[new] = copy.deepcopy(self.state[old])
        self.layers.insert(place, layer)


def grow_vocabulary(live):
    live.resize(live.model.model.embed_tokens, 0, 45)
    if not live.model.config.tie_word_embeddings:
        live.resize(live.model.lm_head, 0, 45)
    live.model.config.vocab_size = 45


def resize_mlps(live, size):
    for layer in live.layers:
        live.resize(layer.mlp.gate_proj, 0, size)
        live.resize(layer.mlp.up_proj, 0, size)
        live.resize(layer.mlp.down_proj, 1, size)


def reset_states(live):
    for parameter in live.layers[1].parameters():
        del live.state[parameter]


def drop_biases(live):
    for module in live.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.bias = None


def freeze(live):
    live.layers[0].mlp.up_proj.weight.requires_grad_(False)


def tie_head(live):
    live.model.lm_head.weight = live.model.model.embed_tokens.weight


def tie_embeddings(live):
    live.model.model.embed_tokens.weight = live.model.lm_head.weight


def drop_layer(live):
    del live.layers[1]


def copy_layers(live):
    live.copy_layer(2, 0)
    live.copy_layer(1, 4)


def set_values(live):
    live.model.model.embed_tokens.weight.copy_(values(37, 24))
    live.state[live.model.model.norm.weight]["exp_avg"].copy_(values(24))


def add_head(live):
    live.model.lm_head.weight = torch.nn.Parameter(values(37, 24))


def scale_rate(live):
    for group in live.groups:
        group["lr"] *= 0.25
        group["initial_lr"] *= 0.25
    live.scheduler.base_lrs = [rate * 0.25 for rate in live.scheduler.base_lrs]


def several(live):
    for surgery in (grow_vocabulary, drop_layer, scale_rate):
        surgery(live)
    live.copy_layer(0, 1)
    live.copy_layer(2, 1)


def train_with(surgery, options):
    """An unbroken run in one process, with the surgery after the step at which the others save."""

    class Surgeon(trainer_jobs._Recorder):  # noqa: SLF001
        @torch.no_grad()
        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
            super().on_step_end(args, state, control)
            if surgery and state.global_step == trainer_jobs.SAVED_STEP:
                live = Live(model, optimizer, lr_scheduler)
                surgery(live)
                live.regroup()

    # The Trainer wraps even one rank in DDP, which would go on waiting for the parameters that were replaced.
    unwrapped = mock.patch.object(DistributedDataParallel, "forward", lambda self, **inputs: self.module(**inputs))
    with mock.patch.object(trainer_jobs, "_Recorder", Surgeon), unwrapped:
        return trainer_jobs.train(trainer_jobs.Job("plain"), functools.partial(model, **options))
