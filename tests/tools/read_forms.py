"""usage: read_forms.py TREE EXPECTED. Parses every form of every tensor, read and mapped, against an expected.tsv."""

import ast
import hashlib
import json
import math
import mmap
import struct
import sys
import zipfile
from pathlib import Path

NUMPY = {"bool": "|b1", "int8": "|i1", "uint8": "|u1", "complex64": "<c8", "complex128": "<c16"}
NUMPY |= {f"{kind}{bits}": f"<{kind[0]}{bits // 8}" for kind in ("int", "uint", "float") for bits in (16, 32, 64)}
SAFETENSORS = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64", "float8_e4m3fn": "F8_E4M3"}
SAFETENSORS |= {"float8_e5m2": "F8_E5M2"}
SAFETENSORS |= {f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint", "float") for n in (8, 16, 32, 64)}


def e4m3(byte):
    exponent, fraction = byte >> 3 & 15, byte & 7
    size = fraction / 8 * 2**-6 if exponent == 0 else (1 + fraction / 8) * 2 ** (exponent - 7)
    return math.copysign(size, -(byte >> 7) or 1)


def widened(dtype, data):
    if dtype == "bfloat16":
        return b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    if dtype == "float8_e5m2":
        return b"".join(struct.pack("<f", *struct.unpack("<e", bytes([0, byte]))) for byte in data)
    if dtype == "float8_e4m3fn":
        return b"".join(struct.pack("<f", e4m3(byte)) for byte in data)
    return data


def content(path):
    data = path.read_bytes()
    assert path.stat().st_size == len(data), f"{path}: stat gives another size"
    with open(path, "rb") as file:
        for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE) if data else ():
            with mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ) as mapping:
                assert mapping[:] == data, f"{path}: a mapping differs from a read"
    return data


def check_npy(path, dtype, shape, data):
    image = content(path)
    assert image[:8] == b"\x93NUMPY\x01\x00", path
    end = 10 + struct.unpack_from("<H", image, 8)[0]
    wanted = {"descr": NUMPY.get(dtype, "<f4"), "fortran_order": False, "shape": tuple(shape)}
    assert ast.literal_eval(image[10:end].decode()) == wanted, path
    assert image[end:] == widened(dtype, data), path


def check_safetensors(path, name, dtype, shape, data):
    if dtype not in SAFETENSORS:
        assert not path.exists(), path
        return
    image = content(path)
    end = 8 + struct.unpack_from("<Q", image)[0]
    header = json.loads(image[8:end])
    header.pop("__metadata__", None)
    assert header == {name: {"dtype": SAFETENSORS[dtype], "shape": shape, "data_offsets": [0, len(data)]}}, path
    assert image[end:] == data, path


def check_pt(path, data):
    """zipfile lists the entries but cannot read them, as their CRCs are zero."""
    image = content(path)
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.split("/", 1)[1]: entry for entry in archive.infolist()}
    assert {"data.pkl", "version"} <= entries.keys(), path
    entry = entries["data/0"]
    begin = entry.header_offset + 30 + sum(struct.unpack_from("<HH", image, entry.header_offset + 26))
    assert image[begin : begin + entry.file_size] == data, path


def main(tree, expected):
    for line in expected.read_text().splitlines():
        path, dtype, text, digest = line.split("\t")
        shape, data = json.loads(text), content(tree / f"{path}.bin")
        assert hashlib.sha256(data).hexdigest() == digest, path
        check_npy(tree / f"{path}.npy", dtype, shape, data)
        check_safetensors(tree / f"{path}.safetensors", ".".join(path.split("/")[1:]), dtype, shape, data)
        check_pt(tree / f"{path}.pt", data)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
