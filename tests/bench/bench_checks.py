"""Compare what a contender made with the truth: what the live objects held when the checkpoint was saved.

Each check takes the Input and the path of the output, and raises Wrong.
"""

import filecmp
import hashlib
import json
import math
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from bench_peers import ONE_TENSOR


class Wrong(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Wrong(complaint)


def same_paths(found, expected):
    odd = sorted(set(found) ^ set(expected))
    require(not odd, f"{len(odd)} tensors are missing or unexpected, such as {odd[:3]}")


def same_bytes(source, path, data, dtype):
    fact = source.truth[path]
    # Casts leave 0-dim states alone, and those are float32 in every input.
    expected = fact["digest"][dtype if fact["shape"] else "float32"]
    require(hashlib.sha256(data).hexdigest() == expected, f"{path} has the wrong bytes")


def same_tensors(source, tensors, flat=False):
    for path, tensor in tensors.items():
        require(flat or list(tensor.shape) == source.truth[path]["shape"], f"{path} has the wrong shape")
        same_bytes(source, path, tensor.contiguous().reshape(-1).view(torch.uint8).numpy(), "float32")


def digests(source, file):
    expected = {path: fact["digest"]["float32"] for path, fact in source.truth.items()}
    require(json.loads(file.read_text()) == expected, "a tensor was loaded with the wrong bytes")


def tree(source, root, suffix, dtype):
    for path in source.truth:
        file = root / (path + suffix)
        same_bytes(source, path, np.load(file).tobytes() if suffix == ".npy" else file.read_bytes(), dtype)


def converted(source, root):
    """The moments are the source's, and so are the full-precision weights, whether either side calls them masters."""
    for path in source.truth:
        name = path.split("/")[1]
        is_weight = path.startswith("model/") or path.endswith("/fp32")
        file = root / (f"views/weights=master/model/{name}" if is_weight else path)
        same_bytes(source, path, Path(f"{file}.bin").read_bytes(), "float32")


def one_tensor(source, out):
    same_tensors(source, {"optim/" + "/".join(ONE_TENSOR): torch.from_numpy(np.load(out))})


def only_tensor(source, out):
    (path,) = source.truth
    same_bytes(source, path, out.read_bytes(), "float32")


def copy(source, out):
    for file in source.files():
        require(filecmp.cmp(file, out / file.relative_to(source.path), shallow=False), f"{file.name} differs")


def state_pt(source, out, arch=""):
    state = torch.load(out, mmap=True, weights_only=True)
    tensors = {f"model/{name}": weight for name, weight in state["model"].items()}
    for name, states in state["optimizer"]["state"].items():
        tensors |= {f"optim/{name}/{key}": value for key, value in states.items()}
    tensors = {arch + path: tensor for path, tensor in tensors.items()}
    same_paths(tensors, [path for path in source.truth if path.startswith((f"{arch}model/", f"{arch}optim/"))])
    same_tensors(source, tensors)


def element_count(source, out):
    count = sum(math.prod(fact["shape"]) for fact in source.truth.values())
    require(int(out.read_text()) == count, "some elements are missing")


def master_weights(source, out):
    weights = torch.load(out / "pytorch_model.bin", mmap=True) if out.is_dir() else safetensors.torch.load_file(out)
    tensors = {f"optim/{name}/fp32": weight for name, weight in weights.items()}
    same_paths(tensors, [path for path in source.truth if path.endswith("/fp32")])
    same_tensors(source, tensors)


def merged_weights(source, out):
    tensors = {f"model/{name}": x for name, x in safetensors.torch.load_file(out / "model.safetensors").items()}
    same_paths(tensors, [path for path in source.truth if path.startswith("model/")])
    return tensors


def exact_mean(source, out):
    same_tensors(source, merged_weights(source, out))


def rough_mean(source, out):
    """For the peer, which adds in float32."""
    for path, tensor in merged_weights(source, out).items():
        rms = tensor.double().square().mean().sqrt().item()
        require(math.isclose(rms, source.truth[path]["rms"], rel_tol=1e-6), f"{path} is not the mean")


def universal(source, out):
    zero = out / (out / "latest_universal").read_text().strip() / "zero"
    for path in source.truth:
        saved = torch.load(zero / f"{path.removeprefix('optim/')}.pt", mmap=True)
        # DeepSpeed's own converter writes bare, flat tensors for stage 3.
        bare = torch.is_tensor(saved)
        same_tensors(source, {path: saved if bare else saved["param"]}, flat=bare)


def statistics(source, out):
    rows = {row["path"]: row for row in json.loads(out.read_text())}
    same_paths(rows, source.truth)
    for path, fact in source.truth.items():
        row = rows[path]
        require((row["count"], row["nan"], row["inf"]) == (math.prod(fact["shape"]), 0, 0), f"{path}: wrong counts")
        for column in ("min", "max", "rms"):
            # The margins are for the peer, which squares and sums in float32.
            close = math.isclose(row[column], fact[column], rel_tol=1e-4, abs_tol=1e-18)
            require(close, f"{path}: {column} is {row[column]}, not {fact[column]}")


def accident(source, out):
    first = json.loads(out.read_text())[0]
    require(source.truth.items() <= first.items(), f"the first finding is {first}")


def pieces_in(source):
    """For the inputs in which every rank file has a piece of every tensor."""
    return len(source.truth) * len(list(source.path.glob("*.distcp")))


def piece_count(source, out):
    require(int(out.read_text()) == pieces_in(source), "wrong number of pieces")


def listing(source, out):
    rows = {row["path"]: row for row in json.loads(out.read_text())}
    same_paths(rows, source.truth)
    for path, fact in source.truth.items():
        require(rows[path]["bytes"] == 4 * math.prod(fact["shape"]), f"{path} has the wrong size")
    require(sum(row["shards"] for row in rows.values()) == pieces_in(source), "wrong number of pieces")


def whole_index(source, file):
    with closing(sqlite3.connect(file)) as index:
        (count,) = index.execute("SELECT count(*) FROM shards").fetchone()
    require(count == pieces_in(source), f"the index holds {count} pieces")
