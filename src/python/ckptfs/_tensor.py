"""Lazy tensors and their slices."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._library import Box, Handle, call, library, numbers, read

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    from torch import Tensor as TorchTensor

Index = SupportsIndex | slice | EllipsisType


class Tensor:
    """A tensor of a checkpoint, or a slice of one. Nothing is read until `numpy()` or `torch()` is called.

    It takes integers, slices with a positive step, and `...`:

        weight = ckpt["model/layers.0.w1.weight"]
        weight.shape, weight.dtype      # (4096, 1024), "bfloat16"
        weight[1:, :8].torch()          # reads these eight columns alone
    """

    __module__ = "ckptfs"

    path: str
    """Its path in the tree."""
    dtype: str
    """The name that torch has for its dtype, such as "bfloat16"."""

    def __init__(self, pointer: int, path: str) -> None:
        self._handle = Handle(pointer, library.ckptfs_tensor_close)
        self.path = path
        self.dtype = library.ckptfs_tensor_dtype(pointer).decode()
        shape = library.ckptfs_tensor_shape(pointer)[: library.ckptfs_tensor_ndim(pointer)]
        # The indices that it takes of each axis of the whole tensor. An integer has removed its axis.
        self._indices: tuple[range | int, ...] = tuple(map(range, shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(taken) for taken in self._indices if isinstance(taken, range))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in its own dtype."""
        return math.prod(self.shape) * int(library.ckptfs_tensor_element_size(self._handle))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.path}: has no axis, and so no length; .torch() and .numpy() read a lazy tensor")
        return self.shape[0]

    def __bool__(self) -> bool:
        """True, since its values have not been read."""
        return True

    def item(self) -> Any:
        """Read its one element as a Python number, as `int()` and `float()` also do."""
        if math.prod(self.shape) != 1:
            raise TypeError(f"{self.path}: has the shape {self.shape}, and so is not one number")
        return self.numpy().item()

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        keys = list(key) if isinstance(key, tuple) else [key]
        at = next((i for i, each in enumerate(keys) if each is ...), len(keys))
        del keys[at : at + 1]
        if len(keys) > self.ndim:
            raise IndexError(f"{self.path}: {len(keys)} indices are too many for the shape {self.shape}")
        keys[at:at] = [slice(None)] * (self.ndim - len(keys))
        remaining = iter(keys)
        part = copy.copy(self)
        part._indices = tuple(
            self._narrow(taken, next(remaining)) if isinstance(taken, range) else taken for taken in self._indices
        )
        return part

    def _narrow(self, taken: range, key: Index) -> range | int:
        if isinstance(key, slice):
            if key.step is not None and key.step < 1:
                raise ValueError(f"{self.path}: a slice's step must be positive")
            return taken[key]
        if isinstance(key, bool) or not isinstance(key, SupportsIndex) or getattr(key, "ndim", 0) > 0:
            raise TypeError(f"{self.path}: takes integers, slices and one `...`; read it first for other indexing")
        if not -len(taken) <= operator.index(key) < len(taken):
            raise IndexError(f"{self.path}: the index {key} is out of range for the shape {self.shape}")
        return taken[key]

    def _box(self, address: int, strides: Sequence[int] | None = None) -> Box:
        """Its elements, and where they go. With strides, no integer may have removed an axis."""
        axes = [taken if isinstance(taken, range) else range(taken, taken + 1) for taken in self._indices]
        return Box(
            self._handle._as_parameter_,
            numbers([taken.start if taken else 0 for taken in axes]),
            numbers([len(taken) for taken in axes]),
            numbers([taken.step if len(taken) > 1 else 1 for taken in axes]),
            address,
            None if strides is None else numbers(strides),
        )

    def numpy(self) -> npt.NDArray[Any]:
        """Read it into a new array. As in a .npy file of the tree, bfloat16 and float8 are widened exactly to float32.

        ckpt["optim/norm.weight/exp_avg"].numpy().mean()
        """
        import numpy as np

        wide = Tensor(call(library.ckptfs_private_for_numpy, self._handle), self.path)
        wide._indices = self._indices
        array = np.empty(self.shape, wide.dtype)
        read([wide._box(array.ctypes.data)])
        return array

    def torch(self) -> TorchTensor:
        """Read it into a new tensor on the CPU, in its own dtype.

        ckpt["model/norm.weight"].torch().cuda()
        """
        import torch

        tensor = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="cpu")
        read([self._box(tensor.data_ptr())])
        return tensor

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self.path}: must be read into a new array")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<ckptfs.Tensor {self.path!r}, {self.dtype} {list(self.shape)}>"
