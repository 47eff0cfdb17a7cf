"""A file of the tree as a raw stream."""

import ctypes
import errno
import io
import os
from typing import TYPE_CHECKING

from ._library import Handle, call, library

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RawFile(io.RawIOBase):
    mode = "rb"

    def __init__(self, pointer: int, name: str) -> None:
        self._handle: Handle | None = Handle(pointer, library.ckptfs_file_close)
        self._size: int = library.ckptfs_file_size(self._handle)
        self._position = 0
        self.name = name

    def _open_handle(self) -> Handle:
        if (handle := self._handle) is None:
            raise ValueError(f"{self.name}: is closed")
        return handle

    def close(self) -> None:
        self._handle = None
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._open_handle()
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence)
        if origin is None or not 0 <= origin + offset < 1 << 63:
            raise OSError(errno.EINVAL, f"{self.name}: cannot seek to {offset} with whence={whence}")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        length = memoryview(buffer).nbytes
        memory = (ctypes.c_char * length).from_buffer(buffer)
        count = call(library.ckptfs_file_read, self._open_handle(), self._position, memory, length)
        self._position += count
        return count

    def readall(self) -> bytes:
        """One call of the library, where the inherited method would make one for every few kilobytes."""
        return self.read(max(self._size - self._position, 0)) or b""

    def __repr__(self) -> str:
        return f"<ckptfs file {self.name!r}, {self._size} bytes>"
