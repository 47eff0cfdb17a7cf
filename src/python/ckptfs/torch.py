"""A StorageReader with which `dcp.load` resumes from any checkpoint that ckptfs reads."""

from __future__ import annotations

import functools
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ._checkpoint import Checkpoint, CheckpointWarning, Option, Path, option_words
from ._file import RawFile
from ._library import call, call_for_json, library, read
from ._tensor import Tensor

__all__ = ["Reader"]

_STAGING_BYTES = 32 << 20
# Between two calls of the library, Python can take a Ctrl-C and another thread can fork.
_BATCH_BYTES, _BATCH_TENSORS = 1 << 30, 4096


class Reader(StorageReader):
    """Gives `dcp.load` the keys of the checkpoint's export/dcp. It takes the arguments of `ckptfs.open`.

    Each rank reads only its own boxes, on all cores, straight into its tensors.

        model_state, optimizer_state = get_state_dict(model, optimizer)
        state = {"model": model_state, "optimizer": optimizer_state}
        dcp.load(state, storage_reader=ckptfs.torch.Reader("zero3-run/checkpoint-9000"))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    `like=` takes the keys from a checkpoint of the new job. `prime=True` supplies missing optimizer states.
    """

    def __init__(
        self, path: Path, view: str | None = None, *, views: Mapping[str, Path] | None = None, **options: Option
    ) -> None:
        self._view, self._options = view, option_words(views, options)
        self._open(path)

    def _open(self, path: Path) -> None:
        self._checkpoint = Checkpoint(path, self._view, self._options)
        self._rank, self._is_coordinator, self._has_loaded = _own_rank(), False, False
        self._tensors: dict[str, Tensor] = {}
        self._item_numbers: dict[str, int] = {}
        # A refusal is raised here, since dcp.load would turn one from read_metadata into "metadata is None".
        self._keys = self._list_keys(self._rank)

    @property
    def checkpoint_id(self) -> str:
        return self._checkpoint._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return os.path.exists(checkpoint_id)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self._open(checkpoint_id or self.checkpoint_id)

    def _list_keys(self, rank: int) -> list[tuple[int, str, list[str | int], bool]]:
        keys: list[Any] = call_for_json(library.ckptfs_private_dcp_keys, self._checkpoint._open_handle(), rank)
        return keys

    def _describe(self, rank: int, metadata: Metadata) -> Metadata:
        """A tensor is one chunk however it was saved, so that a rank's shard is one item of its plan."""
        if rank != self._rank:
            self._rank, self._keys = rank, self._list_keys(rank)
        metadata.state_dict_metadata, metadata.planner_data = _Descriptions(), {}
        handle = self._checkpoint._open_handle()
        for number, key, steps, is_tensor in self._keys:
            metadata.planner_data[key] = tuple(steps)
            if not is_tensor:
                self._item_numbers[key] = number
                metadata.state_dict_metadata[key] = BytesStorageMetadata()
                continue
            tensor = self._tensors[key] = Tensor(call(library.ckptfs_private_dcp_tensor, handle, number), key)
            size = torch.Size(tensor.shape)
            whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            properties = TensorProperties(dtype=getattr(torch, tensor.dtype))
            metadata.state_dict_metadata[key] = TensorStorageMetadata(properties, size, [whole])
        return metadata

    def read_metadata(self, rank: int | None = None) -> Metadata:
        """The keys of a rank, by default this one. They differ only where ranks saved values of their own."""
        if self._has_loaded:  # The path may hold a newer save by now.
            self.reset()
        return self._describe(_own_rank() if rank is None else rank, Metadata({}, storage_data={}))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if (rank := kwargs.get("rank")) not in (None, self._rank):  # The load is within a smaller process group.
            self._describe(rank, metadata)
        self._is_coordinator = is_coordinator
        if is_coordinator:
            self._checkpoint._warn()

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._has_loaded = True
        loader, kept = _Loader(planner), set()
        for item in plan.items:
            key = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO and key not in self._item_numbers:
                kept.add(key.rpartition(".")[2])
            elif item.type == LoadItemType.BYTE_IO:
                handle = self._checkpoint._open_handle()
                file = RawFile(call(library.ckptfs_private_dcp_file, handle, self._item_numbers[key]), key)
                planner.load_bytes(item, io.BytesIO(file.readall()))
            else:
                box = zip(item.storage_offsets, item.lengths, strict=True)
                loader.add(item, self._tensors[key][tuple(slice(start, start + size) for start, size in box)])
        loader.flush()
        if kept and self._is_coordinator:
            lacking = f"its groups lack options, which stay as this job has set them: {', '.join(sorted(kept))}"
            warnings.warn(f"{self.checkpoint_id}: {lacking}", CheckpointWarning, stacklevel=2)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def __repr__(self) -> str:
        return f"<ckptfs.torch.Reader of {self._checkpoint!r}>"


def _own_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


class _Descriptions(dict[str, STORAGE_TYPES]):
    """It also admits any option of a saved group, so that the job keeps its own value of one that the group lacks.

    A fused Adam has no `foreach`, say. `like=` fills such gaps from a checkpoint of the job; this does without one.
    An optimizer that has states and no group at all, as in an Orbax checkpoint, lacks every option.
    """

    @functools.cached_property
    def _has_only_states(self) -> bool:
        return any(key.startswith("optimizer.state.") for key in self) and not any(
            ".param_groups" in key for key in self
        )

    def _is_option(self, key: object) -> bool:
        group = str(key).rpartition(".")[0]
        if group.startswith("optimizer.param_groups.") and self._has_only_states:
            return True
        return ".param_groups." in f".{group}" and super().__contains__(f"{group}.lr")

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._is_option(key)

    def __missing__(self, key: str) -> STORAGE_TYPES:
        if not self._is_option(key):
            raise KeyError(key)
        return BytesStorageMetadata()


class _Loader:
    """Fills the tensors that a planner resolves, many in one call of the library where it can."""

    def __init__(self, planner: LoadPlanner) -> None:
        self.planner = planner
        # A planner of the user's may hand out one buffer for every item, and expect each commit before the next.
        is_default = all(
            getattr(type(planner), name) is getattr(DefaultLoadPlanner, name)
            for name in ("resolve_tensor", "commit_tensor")
        )
        self.batches = getattr(planner, "supports_batched_resolve", is_default)
        self.pending: list[tuple[ReadItem, torch.Tensor]] = []
        # Tied weights have the same memory, which is read once. As in torch's own reader, the last item counts.
        self.sources: dict[object, tuple[Tensor, torch.Tensor]] = {}
        self.pending_bytes = 0
        self.staging: torch.Tensor | None = None

    def add(self, item: ReadItem, source: Tensor) -> None:
        target = self.planner.resolve_tensor(item).detach()
        if target.shape != source.shape:
            raise ValueError(f"{source.path}: has the shape {source.shape} here, and its target {tuple(target.shape)}")
        self.pending.append((item, target))
        if _is_plain_memory(target) and target.dtype == getattr(torch, source.dtype):
            self.sources[target.data_ptr(), target.shape, target.stride()] = source, target
            self.pending_bytes += source.nbytes
        else:
            self.copy_through_staging(source, target)
        if not self.batches or self.pending_bytes >= _BATCH_BYTES or len(self.pending) >= _BATCH_TENSORS:
            self.flush()

    def flush(self) -> None:
        read([source._box(target.data_ptr(), target.stride()) for source, target in self.sources.values()])
        for _, target in self.sources.values():
            if not target.is_inference():  # Autograd must learn of the write, as it does from copy_.
                torch.autograd.graph.increment_version(target)
        for item, target in self.pending:
            self.planner.commit_tensor(item, target)
        self.pending, self.sources, self.pending_bytes = [], {}, 0

    def copy_through_staging(self, source: Tensor, target: torch.Tensor) -> None:
        """torch does the copy, to whatever device, dtype or subclass the target has."""
        if self.staging is None:
            self.staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=target.is_cuda)
        for part, place in _parts(source, target):
            staged = self.staging[: part.nbytes].view(getattr(torch, part.dtype)).view(part.shape)
            read([part._box(staged.data_ptr())])
            place.copy_(staged)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether writing elements at its address does what copy_ would."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
        and 0 not in tensor.stride()
    )


def _parts(source: Tensor, target: torch.Tensor) -> Iterator[tuple[Tensor, torch.Tensor]]:
    """Cut both alike, into parts that fit the staging buffer."""
    if source.nbytes <= _STAGING_BYTES:
        yield source, target
    elif (rows := _STAGING_BYTES // (source.nbytes // len(source))) == 0:
        for row in range(len(source)):
            yield from _parts(source[row], target[row])
    else:
        for first in range(0, len(source), rows):
            yield source[first : first + rows], target[first : first + rows]
