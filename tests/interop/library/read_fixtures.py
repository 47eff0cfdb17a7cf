"""Reads cases with an installed package and NumPy alone. usage: python read_fixtures.py CASE..."""

import hashlib
import io
import sys
import warnings
from pathlib import Path

import ckptfs
import numpy as np

warnings.simplefilter("ignore", ckptfs.CheckpointWarning)


def check(case, expected):
    """expected.tsv is about the checkpoint, and expected-NAME.tsv about the step of that name, or else that arch."""
    path, view, name = case / "ckpt", None, expected.stem.partition("-")[2]
    if (path / name).is_dir():
        path = path / name
    elif name:
        view = f"arch={name}"
    names = case / "param-names.txt"
    with ckptfs.open(path, view, names=names if names.exists() else None) as ckpt:
        for line in expected.read_text().splitlines():
            key, dtype, shape, digest = line.split("\t")
            tensor, raw = ckpt[key], ckpt.open(f"{key}.bin").read()
            assert (tensor.dtype, str(list(tensor.shape)).replace(" ", "")) == (dtype, shape), (case, key)
            assert hashlib.sha256(raw).hexdigest() == digest, (case, key)
            if hasattr(np, dtype):
                assert tensor.numpy().tobytes() == raw, (case, key)
            elif f"{key}.npy".rpartition("/")[2] in ckpt.listdir(key.rpartition("/")[0]):
                assert tensor.numpy().tobytes() == np.load(io.BytesIO(ckpt.open(f"{key}.npy").read())).tobytes()


files = [(Path(case), expected) for case in sys.argv[1:] for expected in Path(case).glob("expected*.tsv")]
for case, expected in files:
    check(case, expected)
assert "torch" not in sys.modules and Path(ckptfs.__file__).is_relative_to(sys.prefix)
print(f"{len(files)} read")
