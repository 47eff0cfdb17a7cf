"""Train with DeepSpeed on gloo ranks, and read its live state. Every function runs on all ranks."""

import deepspeed
import small_nets
import torch
import torch.distributed as dist
import tree_checks
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

MOMENTS = ("exp_avg", "exp_avg_sq")
BF16 = {"bf16": {"enabled": True}}
BF16_OPTIMIZER = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
FP16 = {"fp16": {"enabled": True, "loss_scale": 8}}
UNIVERSAL = {"checkpoint": {"load_universal": True}}


def zero(stage, **options):
    # The default buckets take gigabytes a rank.
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    return {"zero_optimization": {"stage": stage, **sizes, **options}}


def join():
    # Gloo is enough, and DeepSpeed's own shared-memory collectives would have to be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


def start(model, optimizer, config, **more):
    join()
    # DeepSpeed clips gradients by default, and plain torch does not.
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        **config,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **more)[0]


def train(engine, steps, loss=None):
    loss = loss or (lambda step: engine(small_nets.batch(step, engine.module.sizes.vocabulary)))
    for step in steps:
        engine.backward(loss(step))
        engine.step()


def weights(engine):
    """The module's state dict. ZeRO-3 saves only the masters of what it trains, so those stand for the weights."""
    if engine.zero_optimization_stage() < 3:
        return {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        state = {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}
    return state | {
        name: safe_get_full_fp32_param(each).clone() for name, each in parameters.items() if each.requires_grad
    }


def step_count(engine):
    steps = [state["step"] for state in engine.optimizer.optimizer.state.values()]
    assert all(step == steps[0] for step in steps), steps
    return tree_checks.as_tensor(steps[0]).clone()


def _by_accessors(engine):
    for weight in engine.module.parameters():
        if weight.requires_grad:
            moments = {key: safe_get_full_optimizer_state(weight, key) for key in MOMENTS}
            yield weight, {"fp32": safe_get_full_fp32_param(weight), **moments}


def _by_place_in_buffer(wrapper):
    """At stages 1 and 2 the accessors know only the first group, and ignore the order of round_robin_gradients.

    But a weight is a view of its group's buffer, and its states lie at the same place in theirs.
    """
    for i, master in enumerate(wrapper.single_partition_of_fp32_groups):
        ranks, buffers = wrapper.real_dp_process_group[i], {}
        for key, part in {"fp32": master, **{key: wrapper.optimizer.state[master][key] for key in MOMENTS}}.items():
            parts = [torch.empty_like(part) for _ in range(ranks.size())]
            dist.all_gather(parts, part.detach(), ranks)
            buffers[key] = torch.cat(parts)
        for weight in wrapper.bit16_groups[i]:
            start = (weight.data_ptr() - wrapper.bit16_groups_flat[i].data_ptr()) // weight.element_size()
            yield weight, {key: flat.narrow(0, start, weight.numel()).view_as(weight) for key, flat in buffers.items()}


def states(engine):
    """{fqn: {state: whole tensor}}."""
    wrapper = engine.optimizer
    pairs = _by_place_in_buffer(wrapper) if isinstance(wrapper, DeepSpeedZeroOptimizer) else _by_accessors(engine)
    names = {weight: name for name, weight in engine.module.named_parameters()}
    return {
        names[weight]: {"step": step_count(engine), **{key: tensor.clone() for key, tensor in state.items()}}
        for weight, state in pairs
    }


def live(engine):
    return tree_checks.by_path(weights(engine), states(engine))


def merged(tensors):
    """The union of all ranks' dicts, which must agree where they overlap."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensors)
    union = {}
    for part in parts:
        for path, tensor in part.items():
            assert torch.equal(union.setdefault(path, tensor), tensor), f"{path}: the ranks disagree"
    return union
