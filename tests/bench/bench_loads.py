"""Loads into tensors that exist already. It takes the arguments of main() as bench_forks.serve() does.

Only the load is measured. The result is its seconds, and how far the resident memory rose above the tensors.
"""

import hashlib
import json
import time
from pathlib import Path

import ckptfs.torch
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from bench_forks import serve


def reader(state, checkpoint, state_folder):
    dcp.load(state, storage_reader=ckptfs.torch.Reader(checkpoint, state=state_folder))


def file_system_reader(state, checkpoint, _state_folder):
    dcp.load(state, storage_reader=dcp.FileSystemReader(checkpoint))


def load_file(state, checkpoint, _state_folder):
    for name, tensor in safetensors.torch.load_file(f"{checkpoint}/model.safetensors").items():
        state[f"model.{name}"].copy_(tensor)


def key_of(path):
    return path.replace("optim/", "optimizer/state/", 1).replace("/", ".")


def resident(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def main(loader, checkpoint, truth_file, state_folder, digests):
    truth = json.loads(Path(truth_file).read_text())
    state = {key_of(path): torch.ones(fact["shape"]) for path, fact in truth.items()}
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = resident("VmRSS"), time.perf_counter()
    globals()[loader](state, checkpoint, state_folder)
    seconds, beyond = time.perf_counter() - start, resident("VmHWM") - before
    if digests:
        found = {path: hashlib.sha256(state[key_of(path)].numpy()).hexdigest() for path in truth}
        Path(digests).write_text(json.dumps(found))
    return seconds, beyond


if __name__ == "__main__":
    serve(main)
