"""Read a sharded training checkpoint in this process, without a mount.

    import ckptfs

    with ckptfs.open("run/step-1000") as ckpt:
        rows = ckpt["optim/layers.0.w1.weight/exp_avg"][:8].numpy()

`ckptfs.torch.Reader` lets `dcp.load` resume from any checkpoint. torch is imported only where it is used.
"""

import importlib
from typing import TYPE_CHECKING

from ._checkpoint import Checkpoint, CheckpointWarning, open
from ._library import Error, library
from ._tensor import Tensor

__all__ = ["Checkpoint", "CheckpointWarning", "Error", "Tensor", "open"]
__version__: str = library.ckptfs_version().decode()

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
