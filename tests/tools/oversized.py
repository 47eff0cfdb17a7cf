"""usage: oversized.py KIND PATH. Writes an input that is past one of the limits in src/base/limits.h."""

import os
import pickle
import struct
import subprocess
import sys
import zipfile

import forge
from forge import T

MIB = 1 << 20


def with_value(opcodes):
    """A pickle of {"value": ...}, where the opcodes make the value."""
    return b"\x80\x02}X\x05\x00\x00\x00value" + opcodes + b"s."


def nesting(path):
    forge.write(path, forge.torch_zip(with_value(b"]" * 200_000 + b"a" * 199_999)))


def stack(path):
    forge.write(path, forge.torch_zip(with_value(b"N" * (17 * MIB)), compression=zipfile.ZIP_DEFLATED))


def expansion(path):
    value = {"w": T([1])}
    for _ in range(60):
        value = {"a": value, "b": value}
    forge.torch_save(path, value)


def expansion_of_values(path):
    value = [0]
    for _ in range(60):
        value = [value, value]
    forge.torch_save(path, {"value": value})


def cycle(path):
    value = {"w": T([1])}
    value["again"] = value
    forge.torch_save(path, value)


def string_length(path):
    forge.write(path, forge.torch_zip(b"\x80\x04\x8d" + struct.pack("<Q", 1 << 60) + b"short."))


def memo_index(path):
    """A reader whose memo is an array must not grow it to this index."""
    forge.write(path, forge.torch_zip(with_value(b"K\x07r\xff\xff\xff\xfe")))


def unpacked_pickle(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("archive/data.pkl", "w") as entry:
            entry.write(b"\x80\x02")
            for _ in range(260):
                entry.write(b"N0" * (MIB // 2))
            entry.write(b"}.")
        archive.writestr("archive/version", "3\n")


def unpacked_item(path):
    """A DCP whose one tensor of 16 bytes is a zstd frame of 512 MiB."""

    def frame(_):
        command = f"head -c {512 * MIB} /dev/zero | zstd -1 --no-check"
        return subprocess.run(command, shell=True, check=True, capture_output=True).stdout

    forge.dcp(path, {"model": {"w": T([4])}}, pack=frame)


def zip_directory(path):
    """A sparse file whose end record says that nearly all of it is the central directory."""
    size = 600 * MIB
    with open(path, "wb") as file:
        file.write(forge.torch_zip(pickle.dumps({}, protocol=2))[:64])
        file.seek(64 + size)
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 60_000, 60_000, size, 64, 0))


def header(path):
    size = 200 * MIB
    forge.write(path, struct.pack("<Q", size) + b'{"w":')
    os.truncate(path, 8 + size)


def header_nesting(path):
    text = b'{"w":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    forge.write(path, struct.pack("<Q", len(text)) + text)


def axes(path):
    forge.torch_save(path, {"w": T([1] * 17)})


def tensor_bytes(path):
    forge.torch_save(path, {"w": T([1 << 40, 1 << 40], data=bytes(4))})


def key(path):
    forge.torch_save(path, {"k" * 5000: T([1])})


def pieces(path):
    """20,000 tensors share one list of 2,000 chunks."""
    forge.dcp(path, {"w": T([2000], ways=2000)}, file_name="__0_0.distcp", aliases=20_000)


def expansion_of_chunks(path):
    forge.dcp(path, {"w": T([200], ways=200)}, file_name="__0_0.distcp", aliases=20_000)


def keys(path):
    forge.torch_save(path, {"w": [T([1])] * (4 * MIB + 1)})


def dcp_keys(path):
    forge.dcp(path, {"w": T([1])}, aliases=4 * MIB)


def objects(path):
    """A legacy torch.save that starts with 4.1 GiB of tuples: each opcode wraps the last one, in eight bytes."""
    with open(path, "wb") as file:
        file.write(b"\x80\x02N")
        for _ in range(525):
            file.write(b"\x85" * MIB)
        file.write(b".")


def rank(path):
    forge.dcp(path, {"model": {"w": T([2], chunks=[(0, [0], [1]), (4_000_000_000, [1], [1])])}})


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](sys.argv[2])
