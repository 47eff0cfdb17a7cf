"""What users run today. usage: python bench_peers.py NAME CKPT OUT

Each peer does its imports and returns its work, so that the work can be timed apart. That time is printed last.
"""

import json
import os
import sys
import time
from pathlib import Path

ONE_TENSOR = ("layers.5.up.weight", "exp_avg")


def empty_like_saved(checkpoint, keys=None):
    """A state dict for dcp.load to fill: the tensors in `keys`, or all."""
    import torch
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {
        key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)
        for key in keys or entries
        if isinstance(entries[key], dcp.TensorStorageMetadata)
    }


def load_one(checkpoint, out):
    import numpy as np
    import torch.distributed.checkpoint as dcp

    def work():
        key = "optimizer.state." + ".".join(ONE_TENSOR)
        state = empty_like_saved(checkpoint, [key])
        dcp.load(state, checkpoint_id=checkpoint)
        with open(out, "wb") as file:
            np.save(file, state[key].numpy())

    return work


def load_and_reduce(checkpoint, out):
    import torch
    import torch.distributed.checkpoint as dcp

    def reduce(x):
        # The cheap way: no copy in float64, and no mask of the finite values.
        low, high = x.aminmax()
        counts = {"nan": x.isnan().count_nonzero(), "inf": x.isinf().count_nonzero()}
        values = {"min": low, "max": high, "mean": x.mean(), "rms": x.square().mean().sqrt()}
        return {name: value.item() for name, value in (counts | values | {"nonzero": torch.count_nonzero(x)}).items()}

    def work():
        state = empty_like_saved(checkpoint)
        dcp.load(state, checkpoint_id=checkpoint)
        rows = []
        for key, tensor in state.items():
            name, _, last = key.removeprefix("optimizer.state.").rpartition(".")
            path = key.replace(".", "/", 1) if key.startswith("model.") else f"optim/{name}/{last}"
            rows.append({"path": path, "count": tensor.numel()} | reduce(tensor))
        Path(out).write_text(json.dumps(rows))

    return work


def load_and_average(run, out):
    import safetensors.torch
    import torch.distributed.checkpoint as dcp

    def work():
        # The cheap way: in float32 and in place, with one spare state dict for all the later steps.
        first, *others = sorted(Path(run).iterdir())
        total, state = empty_like_saved(first), empty_like_saved(first)
        dcp.load(total, checkpoint_id=first)
        for step in others:
            dcp.load(state, checkpoint_id=step)
            for key, tensor in state.items():
                total[key] += tensor
        mean = {key.removeprefix("model."): tensor.div_(1 + len(others)) for key, tensor in total.items()}
        Path(out).mkdir()
        safetensors.torch.save_file(mean, Path(out, "model.safetensors"))
        return total, state

    return work


def dcp_to_torch_save(checkpoint, out):
    from torch.distributed.checkpoint import format_utils

    return lambda: format_utils.dcp_to_torch_save(checkpoint, out)


def read_metadata(checkpoint, out):
    import torch.distributed.checkpoint as dcp

    def work():
        metadata = dcp.FileSystemReader(checkpoint).read_metadata()
        Path(out).write_text(str(len(metadata.storage_data)))
        return metadata

    return work


def zero_to_fp32(checkpoint, out):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    return lambda: convert(checkpoint, out)


def ds_to_universal(checkpoint, out):
    from deepspeed.checkpoint import ds_to_universal as script

    tag = Path(checkpoint, "latest").read_text()
    sys.argv[1:] = ["--input_folder", f"{checkpoint}/{tag}", "--output_folder", f"{out}/{tag}"]
    return lambda: script.main(script.parse_arguments())


def orbax_restore(checkpoint, out):
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    jax.devices()

    def work():
        leaves = checkpointer.metadata(checkpoint).item_metadata.tree
        options = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
        tree = checkpointer.restore(checkpoint, restore_args=options)
        Path(out).write_text(str(sum(array.size for array in jax.tree.leaves(tree) if array.ndim)))
        return tree

    return work


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    work = globals()[sys.argv[1]](*sys.argv[2:])
    start = time.perf_counter()
    result = work()  # kept, so that freeing it is not timed
    print(f"\n{time.perf_counter() - start}", flush=True)
    os._exit(0)  # nor is the interpreter's teardown
