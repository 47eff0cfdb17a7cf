"""Write the TorchRec cases: fused optimizers over table-, row- and column-wise shards, saved through DCP.

usage: python torchrec_fixtures.py OUTDIR        in the environment `torchrec`
"""

import contextlib
from unittest import mock

import cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    GlobalWeightDecayDefinition,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, batched_embedding_kernel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

WORLD_SIZE = 3
STEPS = 3
BATCH = 5
# Name: (rows, columns). FBGEMM wants every shard's width to be a multiple of 4.
# few_rows has an empty shard, and so precedes by_row: the CPU kernel fails at random if its last table is empty.
TABLES = {"by_table": (7, 4), "few_rows": (4, 4), "by_row": (11, 8), "by_column": (5, 12)}

# The CPU build has no kernel for global weight decay, so the decay is set to begin after the last step.
ROWWISE_ADAGRAD = {
    "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "weight_decay": 0.01,
    "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL,
    "global_weight_decay": GlobalWeightDecayDefinition(start_iter=1000),
}
ADAM = {"optimizer": EmbOptimType.ADAM}
PARTIAL_ROWWISE_ADAM = {"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=columns, feature_names=[f"{name}_ids"])
            for name, (rows, columns) in TABLES.items()
        ]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = nn.Linear(sum(columns for _, columns in TABLES.values()), 3)

    def forward(self, features):
        return self.head(self.sparse(features).values())


class AdamKernelStandIn(SplitTableBatchedEmbeddingBagsCodegen):
    """Stands in for FBGEMM's Adam kernels, which exist only for GPUs.

    The names, shapes and dtypes of the states are FBGEMM's: they come from its GPU module, built on the meta device.
    The lookup and the update are plain torch.
    """

    BETAS = (0.9, 0.999)
    EPS = 1e-8

    def __init__(self, embedding_specs, optimizer, device, **options):
        super().__init__(embedding_specs, optimizer=EmbOptimType.EXACT_SGD, device=device, **options)
        gpu_specs = [(*spec[:2], EmbeddingLocation.DEVICE, ComputeDevice.CUDA) for spec in embedding_specs]
        real = SplitTableBatchedEmbeddingBagsCodegen(gpu_specs, optimizer=optimizer, device=torch.device("meta"))
        self.moments = [
            {name: torch.zeros_like(state, device=device) for name, state in states.items()}
            for states in real.get_optimizer_state()
        ]
        self.steps_taken = 0

    def get_optimizer_state(self):
        return self.moments

    def forward(self, indices, offsets, **_):
        self.steps_taken += 1
        weights = self.split_embedding_weights()
        batch = (len(offsets) - 1) // len(self.feature_table_map)
        pooled = []
        for feature, table in enumerate(self.feature_table_map):
            bounds = offsets[feature * batch : (feature + 1) * batch + 1]
            ids = indices[bounds[0] : bounds[-1]]
            weight = weights[table].detach().clone().requires_grad_()
            weight.register_hook(lambda grad, table=table, ids=ids: self.update(table, ids.unique(), grad))
            pooled.append(nn.functional.embedding_bag(ids, weight, bounds[:-1] - bounds[0], mode="sum"))
        return torch.cat(pooled, dim=1)

    @torch.no_grad()
    def update(self, table, rows, grad):
        first, second = self.moments[table]["exp_avg"], self.moments[table]["exp_avg_sq"]
        grad = grad[rows]
        square = grad.square()
        if second.ndim == 1:
            second, square = second.unsqueeze(1), square.mean(dim=1, keepdim=True)
        first[rows] = first[rows].lerp(grad, 1 - self.BETAS[0])
        second[rows] = second[rows].lerp(square, 1 - self.BETAS[1])
        mean = first[rows] / (1 - self.BETAS[0] ** self.steps_taken)
        variance = second[rows] / (1 - self.BETAS[1] ** self.steps_taken)
        self.split_embedding_weights()[table][rows] -= self.get_learning_rate() * mean / (variance.sqrt() + self.EPS)


def build(fused_params, fused_by_table=None, data_parallel=(), dense_kind=torch.optim.Adagrad):
    """The sharded model and its optimizer, on the default process group, of any size.

    `fused_by_table` gives tables optimizers of their own, and the tables in `data_parallel` go to the dense one.
    """
    torch.manual_seed(0)
    model = Recommender()
    for table, kind in (fused_by_table or {}).items():
        _apply_optimizer_in_backward(kind, model.sparse.embedding_bags[table].parameters(), {"lr": 0.1})
    world_size = dist.get_world_size()
    last = world_size - 1
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1, **fused_params})
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse,
        {
            "by_table": sharding_plan.table_wise(rank=last, compute_kernel="fused"),
            "by_row": sharding_plan.row_wise(compute_kernel="fused"),
            "by_column": sharding_plan.column_wise(ranks=[last, 0, last], compute_kernel="fused"),
            "few_rows": sharding_plan.row_wise(compute_kernel="fused"),
            **{table: sharding_plan.data_parallel() for table in data_parallel},
        },
        sharder=sharder,
        local_size=world_size,
        world_size=world_size,
        device_type="cpu",
    )
    kernel = contextlib.nullcontext()
    if fused_params.get("optimizer") in (EmbOptimType.ADAM, EmbOptimType.PARTIAL_ROWWISE_ADAM):
        kernel = mock.patch.object(batched_embedding_kernel, "SplitTableBatchedEmbeddingBagsCodegen", AdamKernelStandIn)
    torch.manual_seed(1 + dist.get_rank())
    with kernel:
        model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
        )
    dense = {
        name: parameter
        for name, parameter in model.named_parameters()
        if name.startswith("head.") or any(f".{table}." in name for table in data_parallel)
    }
    dense_optimizer = KeyedOptimizerWrapper(dense, lambda parameters: dense_kind(parameters, lr=0.1))
    return model, CombinedOptimizer([model.fused_optimizer, dense_optimizer])


def batch(generator):
    return KeyedJaggedTensor.from_lengths_sync(
        keys=[f"{name}_ids" for name in TABLES],
        values=torch.cat([torch.randint(rows, (2 * BATCH,), generator=generator) for rows, _ in TABLES.values()]),
        lengths=torch.full((len(TABLES) * BATCH,), 2),
    )


def train(model, optimizer, steps, without_gradient=()):
    """Take the steps numbered in `steps`; a batch depends only on the step and the rank."""
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        features = batch(generator)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), torch.randn(BATCH, 3, generator=generator)).backward()
        for parameter in without_gradient:
            parameter.grad = None
        optimizer.step()


def local_boxes(tensor):
    """This rank's part of a tensor, as cases.assemble takes it."""
    if isinstance(tensor, ShardedTensor):
        return [(tensor.size(), shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    return [(tensor.shape, [0] * tensor.ndim, tensor)]


def state_dict(model, optimizer):
    return {"model": model.state_dict(), "optim": optimizer.state_dict()}


def live_tensors(state):
    """{path in the tree: whole tensor} for a state_dict(). A rank's optimizer knows only the tables that it holds."""
    local = {f"model/{name}": tensor for name, tensor in state["model"].items()}
    for name, states in state["optim"]["state"].items():
        local |= {f"optim/{name}/{key}": tensor for key, tensor in states.items()}
    return cases.assemble({path: local_boxes(tensor) for path, tensor in local.items()})


def write_case(fused_params, left_out):
    model, optimizer = build(fused_params)
    train(model, optimizer, range(STEPS))
    state = state_dict(model, optimizer)
    if left_out:
        state["optim"]["state"] = {
            name: {key: tensor for key, tensor in states.items() if not key.endswith(f".{left_out}")}
            for name, states in state["optim"]["state"].items()
        }
    tensors = live_tensors(state)
    assert all(f"optim/sparse.embedding_bags.{name}.weight/{name}.momentum1" in tensors for name in TABLES)
    dcp.save(state, checkpoint_id="ckpt")
    if dist.get_rank() == 0:
        cases.write_expected(tensors)


LAYOUT = f"""TorchRec's DistributedModelParallel and CombinedOptimizer, saved by dcp.save under `model` and `optim`
    after {STEPS} steps; gloo, world size {WORLD_SIZE}. Tables: by_table (table-wise, on rank 2), by_row (row-wise: 4, 4
    and 3 rows), few_rows (row-wise: 2, 2 and 0 rows), by_column (column-wise, on ranks 2, 0 and 2). A row-wise state of
    by_column is three different vectors, end to end. The dense head has torch's Adagrad."""
DECAY = """FBGEMM's fused row-wise Adagrad with global weight decay, run by its own CPU kernel. The CPU build cannot
    apply the decay, so it is set to begin at step 1000, and `prev_iter` is still all zeros."""
STAND_IN = """STAND-IN: FBGEMM has this optimizer only for GPUs. The lookup and the update were computed in plain torch,
    so the values are not FBGEMM's. The states' names, shapes and dtypes come from FBGEMM's GPU module on the meta
    device; the sharding, the state dict and the files are TorchRec's and DCP's own."""

# Name: (fused_params, the state that is not saved, paragraphs of ABOUT).
CASES = {
    "torchrec-rowwise-adagrad": (ROWWISE_ADAGRAD, None, [DECAY, "`iter` has one element for each shard of its table."]),
    "torchrec-missing-iter": (
        ROWWISE_ADAGRAD,
        "iter",
        [DECAY, "IMITATED: the run is that of torchrec-rowwise-adagrad; the script drops `iter` before it saves."],
    ),
    "torchrec-adam": (ADAM, None, ["Fused Adam: `momentum1` and `exp_avg_sq` are point-wise.", STAND_IN]),
    "torchrec-partial-rowwise-adam": (
        PARTIAL_ROWWISE_ADAM,
        None,
        ["Fused partial row-wise Adam: `momentum1` is point-wise and `exp_avg_sq` row-wise.", STAND_IN],
    ),
}


def main():
    out = cases.output_folder()
    for name, (fused_params, left_out, about) in CASES.items():
        with cases.new_case(out / name):
            cases.run_ranks(WORLD_SIZE, write_case, fused_params, left_out)
            cases.write_about(["torchrec", "fbgemm-gpu-cpu", "torch"], LAYOUT, *about)


if __name__ == "__main__":
    main()
