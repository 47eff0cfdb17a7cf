"""An open checkpoint."""

from __future__ import annotations

import functools
import io
import json
import os
import pathlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._file import RawFile
from ._library import Handle, NoTensorError, call, call_for_json, call_for_names, encode, library, words
from ._tensor import Tensor

Path = str | os.PathLike[str]
Option = Path | int | bool | Sequence[Path] | None

_MOST_LINES_IN_A_WARNING = 8
_OPTIONS_WITH_PATHS = {"state", "names", "names-from", "like", "hf-assets", "map"}


class CheckpointWarning(UserWarning):
    """New lines of the tree's problems.txt: what is damaged or unnamed, and what an export lacks."""

    __module__ = "ckptfs"


def open(
    path: Path, view: str | None = None, *, views: Mapping[str, Path] | None = None, **options: Option
) -> Checkpoint:
    """Open one checkpoint, in any format that ckptfs reads.

    `view` is a spec, as under views/ in a mount. `views` names files of terms, as `--view NAME=FILE` does. Every other
    reading option of the commands is a keyword, and so are `inexact`, `prime` and `step`. None and False leave an
    option out, and a list repeats it.

        with ckptfs.open("run/step-1000", view="dtype=bfloat16", names="names.txt", no_overlay=True) as ckpt:
            print(list(ckpt))
    """
    checkpoint = Checkpoint(path, view, option_words(views, options))
    checkpoint._warn()
    return checkpoint


def _anchored(path: Path) -> str:
    """A checkpoint is opened again after pickling and for each load, perhaps from another working folder."""
    return str(pathlib.Path(os.fsdecode(path)).absolute()) if path else ""


def option_words(views: Mapping[str, Path] | None, options: Mapping[str, Option]) -> list[str]:
    given = [f"view={name}={_anchored(file)}" for name, file in (views or {}).items()]
    for keyword, values in options.items():
        name = keyword.replace("_", "-")
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is True:
                given.append(name)
            elif name in _OPTIONS_WITH_PATHS and isinstance(value, str | os.PathLike):
                given.append(f"{name}={_anchored(value)}")
            elif value is not None and value is not False:
                given.append(f"{name}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return given


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a checkpoint, by their paths in the tree. `ckptfs.open` makes one.

    Threads and forked processes can share it. Pickling it opens the checkpoint again.

        for path, tensor in ckpt.items():
            print(path, tensor.dtype, tensor.shape)
    """

    __module__ = "ckptfs"

    def __init__(self, path: Path, view: str | None = None, options: Sequence[str] = ()) -> None:
        pointer = call(library.ckptfs_open, encode(path), encode(view or ""), words(options))
        self._handle: Handle | None = Handle(pointer, library.ckptfs_close)
        self._path, self._view, self._options = _anchored(path), view, options
        self._told: set[str] = set()

    def _open_handle(self) -> Handle:
        if (handle := self._handle) is None:
            raise ValueError(f"{self._path}: is closed")
        return handle

    def close(self) -> None:
        """Release it. Tensors and files that were taken from it stay readable until they are released too."""
        self._handle = None

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Checkpoint], tuple[object, ...]]:
        return Checkpoint, (self._path, self._view, self._options)

    # Mapping would compare lazy tensors, by which a checkpoint differs even from itself.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @functools.cached_property
    def _paths(self) -> list[str]:
        return call_for_names(library.ckptfs_list, self._open_handle(), None)

    def __iter__(self) -> Iterator[str]:
        self._open_handle()
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, path: str) -> Tensor:
        if not isinstance(path, str):
            raise KeyError(path)
        return Tensor(call(library.ckptfs_tensor_open, self._open_handle(), encode(path), absent=NoTensorError), path)

    def _raw_file(self, path: Path) -> RawFile:
        return RawFile(call(library.ckptfs_file_open, self._open_handle(), encode(path)), os.fspath(path))

    def _warn(self) -> None:
        lines = self._raw_file("problems.txt").readall().decode(errors="replace").splitlines()
        new = [line for line in lines if line not in self._told]
        self._told.update(new)
        if len(new) > _MOST_LINES_IN_A_WARNING:
            new[_MOST_LINES_IN_A_WARNING:] = ["ckpt.open('problems.txt') has the rest"]
        if new:
            warnings.warn(f"{self._path}: " + "\n".join(new), CheckpointWarning, stacklevel=3)

    def open(self, path: Path) -> io.BufferedReader:
        """Open any file of the tree as a seekable binary file.

        state = torch.load(ckpt.open("export/state.pt"))
        groups = json.load(ckpt.open("param_groups.json"))
        """
        file: io.BufferedReader = io.BufferedReader(self._raw_file(path), 64 << 10)
        self._warn()
        return file

    def listdir(self, folder: Path = "") -> list[str]:
        """The names in a folder of the tree.

        ckpt.listdir("export/hf")      # ["config.json", "model.safetensors", ...]
        """
        return call_for_names(library.ckptfs_list, self._open_handle(), encode(folder))

    def stats(self, *globs: str) -> list[dict[str, Any]]:
        """Read the tensors that match a glob, or all, and return the rows of `ckptfs stats --json`.

        pandas.DataFrame(ckpt.stats("optim/*/exp_avg_sq")).nlargest(5, "max")
        """
        rows: list[dict[str, Any]] = call_for_json(library.ckptfs_private_stats, self._open_handle(), words(globs))
        return rows

    def __repr__(self) -> str:
        view = f", view={self._view!r}" if self._view else ""
        if self._handle is None:
            return f"<ckptfs.Checkpoint {self._path!r}{view}, closed>"
        info = json.loads(self._raw_file("info.json").readall())
        return f"<ckptfs.Checkpoint {self._path!r}{view}, {info['format']}, {len(self)} tensors>"
