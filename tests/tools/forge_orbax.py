"""Writes the smallest Orbax and torchsnapshot checkpoints by hand, without compression, for odd cases."""

import json
import struct

from forge import write

W = struct.pack("<4f", 0, 1, 2, 3)


def varints(*numbers):
    out = bytearray()
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def with_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return data + struct.pack("<I", crc ^ 0xFFFFFFFF)


def envelope(magic, body):
    return with_crc(bytes.fromhex(magic) + struct.pack("<Q", len(body) + 18) + b"\0\0" + body)


def strings(texts, *marks):
    lengths = [len(text) for text in texts]
    return varints(len(texts), *[0] * (len(texts) - 1), *lengths, *marks) + "".join(texts).encode()


def leaf(values, data_file):
    """A value is its bytes, or a range of the data file."""
    ranges = [value for value in values.values() if isinstance(value, range)]
    kinds = [isinstance(value, range) for value in values.values()]
    columns = varints(*map(len, values.values()), *kinds, *[0] * len(ranges), *[value.start for value in ranges])
    inline = b"".join(value for value in values.values() if isinstance(value, bytes))
    return envelope("0cdb20de", b"\0" + strings([data_file], 0) + strings(list(values)) + columns + inline)


def ocdbt(folder, leaves, data_file="d/data"):
    """An interior node over a leaf for each dict, which are in order. Leaf i is the file d/i."""
    nodes, zeros = [leaf(values, data_file) for values in leaves], [0] * len(leaves)
    for number, node in enumerate(nodes):
        write(f"{folder}/d/{number}", node)
    files = strings([f"d/{number}" for number in range(len(nodes))], *zeros)
    columns = varints(*range(len(nodes)), *zeros, *map(len, nodes), *zeros * 3)
    root = envelope("0cdb20de", b"\1" + files + strings([min(values) for values in leaves], *zeros) + columns)
    write(f"{folder}/d/root", root)
    version = varints(1, 1, 1, 0, 0, len(root), 0, 0, 0) + bytes(8) + varints(0)
    write(f"{folder}/manifest.ocdbt", envelope("0cdb3a2a", bytes(21) + strings(["d/root"], 0) + version))


def tree(folder, *paths, **flags):
    about = {"value_type": "np.ndarray"}
    leaves = {str(path): {"key_metadata": [{"key": key} for key in path], "value_metadata": about} for path in paths}
    write(f"{folder}/_METADATA", json.dumps({"tree_metadata": leaves, **flags}).encode())


def zarr2(shape, chunks):
    return json.dumps({"zarr_format": 2, "shape": shape, "chunks": chunks, "dtype": "<f4", "order": "C"}).encode()


def zarr3(shape, chunk, sub_chunk):
    def named(name, **configuration):
        return {"name": name, "configuration": configuration}

    codecs = [named("sharding_indexed", chunk_shape=sub_chunk, codecs=["bytes"], index_codecs=["bytes"])]
    about = {"zarr_format": 3, "data_type": "float32", "fill_value": 0, "chunk_key_encoding": "default"}
    return json.dumps(
        about | {"shape": shape, "chunk_grid": named("regular", chunk_shape=chunk), "codecs": codecs}
    ).encode()


def in_ocdbt(folder, data_file="d/data"):
    """params/w is 0, 1, 2, 3. Its first chunk lies in a leaf, and its second in the data file."""
    tree(folder, ["params", "w"])
    ocdbt(folder, [{"params.w/.zarray": zarr2([4], [2]), "params.w/0": W[:8]}, {"params.w/1": range(8, 16)}], data_file)
    write(f"{folder}/d/data", W)


def in_zarr3(folder, **flags):
    """params/w is 0, 1, 2, 3, and then an absent chunk. Its first moment is in zarr 2."""
    tree(folder, ["params", "w"], ["opt_state", "0", "mu", "w"], **flags)
    write(f"{folder}/params.w/zarr.json", zarr3([5], [4], [2]))
    write(f"{folder}/params.w/c/0", W + struct.pack("<4Q", 0, 8, 8, 8))
    write(f"{folder}/opt_state.0.mu.w/.zarray", zarr2([5], [4]))
    for chunk in 0, 1:
        write(f"{folder}/opt_state.0.mu.w/{chunk}", W)


def with_names(folder, *names):
    """Each dotted name is a leaf. A count or a step is 5, and any other is 0, 1, 2, 3."""
    tree(folder, *[name.split(".") for name in names])
    for name in names:
        shape, data = ([], struct.pack("<f", 5)) if name.endswith(("count", "step")) else ([4], W)
        write(f"{folder}/{name}/.zarray", zarr2(shape, shape))
        write(f"{folder}/{name}/0", data)


def in_msgpack(folder):
    array = b"\x93\x91\x04\xa7float32\xc4\x10" + W
    write(
        f"{folder}/checkpoint",
        b"\x82\xa6params\x81\xa1w\xc7%c\1%s\xa4step\x92\xcd\1\2\xca\0\0\0\0" % (len(array), array),
    )


def snapshot(folder, location="batched/a"):
    """model/w is 0, 1, 2, 3, in a shard of each rank."""
    manifest = {"0/model": {"type": "dict", "keys": ["w"]}, "0/rates": {"type": "list"}}
    manifest["0/rates/0"] = {"type": "float", "serialized_value": "AAAAAAAA4D8="}
    for rank in 0, 1:
        tensor = {"location": location, "serializer": "buffer_protocol", "dtype": "torch.float32", "shape": [2]}
        shard = {"offsets": [2 * rank], "tensor": tensor | {"byte_range": [8 * rank, 8 * rank + 8]}}
        manifest[f"{rank}/model/w"] = {"type": "ShardedTensor", "shards": [shard]}
    write(f"{folder}/.snapshot_metadata", json.dumps({"world_size": 2, "manifest": manifest}).encode())
    write(f"{folder}/batched/a", W)
