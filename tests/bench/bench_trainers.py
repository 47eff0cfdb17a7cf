"""What a job does when it starts. usage: python bench_trainers.py LOADER CKPT [DIGESTS]

Only the load is measured, and its seconds are printed last. DIGESTS gets a digest of each tensor that was loaded.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from bench_memory import warm


def from_pretrained(checkpoint):
    from transformers import LlamaForCausalLM

    def work():
        model = LlamaForCausalLM.from_pretrained(checkpoint)
        for weight in model.parameters():  # Weights are mapped, and only read when they are used.
            weight.detach().max()
        return lambda: ((f"hf:model/{name}", weight.detach()) for name, weight in model.named_parameters())

    return work


def load_checkpoint(checkpoint):
    import bench_inputs
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model, engine = bench_inputs.stepped_engine(stage=2)

    def tensors():
        for name, parameter in model.named_parameters():
            yield f"optim/{name}/fp32", safe_get_full_fp32_param(parameter)
            for key in ("exp_avg", "exp_avg_sq"):
                yield f"optim/{name}/{key}", safe_get_full_optimizer_state(parameter, key)

    return lambda: engine.load_checkpoint(checkpoint) and tensors


def main(loader, checkpoint, digests=None):
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", RANK="0", WORLD_SIZE="1")
    work = globals()[loader](checkpoint)
    warm(3 << 30)
    start = time.perf_counter()
    tensors = work()
    seconds = time.perf_counter() - start
    if digests:
        found = {path: hashlib.sha256(tensor.contiguous().numpy()).hexdigest() for path, tensor in tensors()}
        Path(digests).write_text(json.dumps(found))
    print(f"\n{seconds}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
