"""What a job does when it starts. It takes the arguments of main() as bench_forks.serve() does.

Only the load is measured, and the result is its seconds. The file `digests` gets one for each tensor that was loaded.
"""

import hashlib
import json
import time
from pathlib import Path

import bench_inputs
import torch
from bench_forks import serve
from bench_memory import warm_fragments
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from transformers import LlamaForCausalLM

TAKEN_BYTES = {"from_pretrained": 1 << 30, "load_checkpoint": 3 << 30}


def from_pretrained(checkpoint):
    def work():
        model = LlamaForCausalLM.from_pretrained(checkpoint)
        for weight in model.parameters():  # Weights are mapped, and only read when they are used.
            weight.detach().max()
        return lambda: ((f"hf:model/{name}", weight.detach()) for name, weight in model.named_parameters())

    return work


def load_checkpoint(checkpoint):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model, engine = bench_inputs.new_engine(stage=2)

    def tensors():
        for name, parameter in model.named_parameters():
            yield f"optim/{name}/fp32", safe_get_full_fp32_param(parameter)
            for key in ("exp_avg", "exp_avg_sq"):
                yield f"optim/{name}/{key}", safe_get_full_optimizer_state(parameter, key)

    return lambda: engine.load_checkpoint(checkpoint) and tensors


def main(loader, checkpoint, digests):
    work = globals()[loader](checkpoint)
    with warm_fragments(TAKEN_BYTES[loader]):  # A new engine has used up much of what the benchmark keeps warm.
        start = time.perf_counter()
        tensors = work()
        seconds = time.perf_counter() - start
    if digests:
        found = {path: hashlib.sha256(tensor.contiguous().numpy()).hexdigest() for path, tensor in tensors()}
        Path(digests).write_text(json.dumps(found))
    return seconds


if __name__ == "__main__":
    serve(main)
