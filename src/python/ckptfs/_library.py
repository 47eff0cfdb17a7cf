"""libckptfs through ctypes, which needs no build for each Python, and releases the GIL during every call."""

import ctypes
import errno
import json
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NoReturn


class Error(OSError):
    """A failure, with the message that the program would print. `errno` has its code."""

    __module__ = "ckptfs"

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class NotFoundError(Error, FileNotFoundError):
    """There is no such checkpoint, or no such file in its tree."""


class NoTensorError(Error, KeyError):
    """A checkpoint has no tensor at the path."""


class _Failure(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", ctypes.c_char * 1024))


class Box(ctypes.Structure):
    _fields_ = (
        ("tensor", c_void_p),
        ("start", POINTER(c_int64)),
        ("size", POINTER(c_int64)),
        ("step", POINTER(c_int64)),
        ("data", c_void_p),
        ("strides", POINTER(c_int64)),
    )


_FAILURE, _WORDS = POINTER(_Failure), POINTER(c_char_p)

# The result and then the arguments of each function, as ckptfs.h and private.h declare them.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "open": (c_void_p, c_char_p, c_char_p, _WORDS, _FAILURE),
    "close": (None, c_void_p),
    "list": (c_void_p, c_void_p, c_char_p, _FAILURE),
    "free": (None, c_void_p),
    "tensor_open": (c_void_p, c_void_p, c_char_p, _FAILURE),
    "tensor_close": (None, c_void_p),
    "tensor_dtype": (c_char_p, c_void_p),
    "tensor_element_size": (c_size_t, c_void_p),
    "tensor_ndim": (c_int, c_void_p),
    "tensor_shape": (POINTER(c_int64), c_void_p),
    "read": (c_int, POINTER(Box), c_size_t, _FAILURE),
    "file_open": (c_void_p, c_void_p, c_char_p, _FAILURE),
    "file_close": (None, c_void_p),
    "file_size": (c_uint64, c_void_p),
    "file_read": (c_int64, c_void_p, c_uint64, c_void_p, c_size_t, _FAILURE),
    "private_stats": (c_void_p, c_void_p, _WORDS, _FAILURE),
    "private_for_numpy": (c_void_p, c_void_p, _FAILURE),
    "private_dcp_keys": (c_void_p, c_void_p, c_int64, _FAILURE),
    "private_dcp_tensor": (c_void_p, c_void_p, c_size_t, _FAILURE),
    "private_dcp_file": (c_void_p, c_void_p, c_size_t, _FAILURE),
}

library = ctypes.CDLL(str(Path(__file__).with_name("libckptfs.so")))
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _function = getattr(library, f"ckptfs_{_name}")
    _function.restype, _function.argtypes = _result, _arguments


def call(function: Callable[..., int | None], *arguments: object, absent: type[Error] = NotFoundError) -> int:
    """Call a function that can fail, and raise its failure."""
    failure = _Failure()
    result = function(*arguments, failure)
    if result is not None and result >= 0:
        return result
    message = failure.message.decode(errors="replace")
    if failure.code == errno.ENOMEM:
        raise MemoryError(message)
    raise (absent if failure.code == errno.ENOENT else Error)(failure.code, message)


class Handle:
    """Owns a pointer of the library. A call holds its arguments, so no other thread can release one meanwhile."""

    def __init__(self, pointer: int, release: Callable[[c_void_p], None]) -> None:
        self._as_parameter_ = c_void_p(pointer)
        self._release = release

    def __del__(self) -> None:
        self._release(self._as_parameter_)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a lazy tensor or an open file cannot be pickled; pickle its checkpoint, or what it reads")


def encode(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r}: has a null byte")
    return encoded


def words(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * (len(texts) + 1))(*map(encode, texts))


def numbers(values: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(values))(*values)


def call_for_json(function: Callable[..., int | None], *arguments: object) -> Any:
    text = Handle(call(function, *arguments), library.ckptfs_free)
    return json.loads(ctypes.string_at(text._as_parameter_))


def call_for_names(function: Callable[..., int | None], *arguments: object) -> list[str]:
    memory = Handle(call(function, *arguments), library.ckptfs_free)
    pointers = ctypes.cast(memory._as_parameter_, _WORDS)
    names: list[str] = []
    while (name := pointers[len(names)]) is not None:
        names.append(os.fsdecode(name))
    return names


def read(boxes: Sequence[Box]) -> None:
    """The caller keeps the boxes' tensors and memory alive."""
    call(library.ckptfs_read, (Box * len(boxes))(*boxes), len(boxes))
