"""Writes small checkpoints with known values, sound or not, without PyTorch. Only the standard library is used."""

import array
import io
import itertools
import json
import math
import pickle
import random
import struct
import sys
import types
import zipfile
from collections import OrderedDict
from pathlib import Path

# torch's name: array's type code, torch's storage class, and the names in safetensors and NumPy.
DTYPES = {
    "float32": ("f", "FloatStorage", "F32", "f4"),
    "float64": ("d", "DoubleStorage", "F64", "f8"),
    "int32": ("i", "IntStorage", "I32", "i4"),
    "int64": ("q", "LongStorage", "I64", "i8"),
}
inf, nan = math.inf, math.nan


def named(module, name):
    """A class that pickles as the global `module.name`."""
    parts = module.split(".")
    for count in range(1, len(parts) + 1):
        sys.modules.setdefault(".".join(parts[:count]), types.ModuleType(parts[count - 1]))
    return vars(sys.modules[module]).setdefault(name, type(name, (), {"__module__": module}))


class Call:
    """Pickles as a call of `function`, and then a BUILD if there is a state."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = (function, arguments, state)

    def __reduce__(self):
        return self.reduced


def instance(module, name, **fields):
    value = named(module, name)()
    vars(value).update(fields)
    return value


class T:
    """A tensor. Its values count up from `start` unless `values`, raw `data` or a `seed` is given.

    In a DCP it is cut `ways` ways on `axis`, unless `chunks` lists (rank, offsets, sizes).
    """

    def __init__(self, shape, values=None, dtype="float32", *, start=0, data=None, seed=None, **cut):
        self.shape, self.dtype, self.cut = tuple(shape), dtype, cut
        self.itemsize = array.array(DTYPES[dtype][0]).itemsize
        count = math.prod(shape)
        if seed is not None:
            data = random.Random(seed).randbytes(count * self.itemsize)
        if data is None:
            data = array.array(DTYPES[dtype][0], range(start, start + count) if values is None else values).tobytes()
        self.data = data

    def box(self, offsets, sizes):
        runs = box_runs(self.shape, offsets, sizes, self.itemsize)
        return T(sizes, dtype=self.dtype, data=b"".join(self.data[begin:end] for begin, end in runs))

    def chunks(self):
        if "chunks" in self.cut:
            return self.cut["chunks"]
        ways, axis = self.cut.get("ways", 1), self.cut.get("axis", 0)
        return [(rank, *chunk(self.shape, axis, ways, rank)) for rank in range(ways)]


def strides_of(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def box_runs(shape, offsets, sizes, itemsize):
    """The byte ranges of a box within a C-ordered tensor."""
    if not shape:
        yield 0, itemsize
        return
    strides = strides_of(shape)
    ranges = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    for row in itertools.product(*ranges[:-1]):
        begin = sum(index * stride for index, stride in zip(row, strides[:-1], strict=True)) + offsets[-1]
        yield begin * itemsize, (begin + sizes[-1]) * itemsize


def chunk(shape, axis, ways, rank):
    """The offsets and sizes that torch.chunk gives a rank."""
    offsets, sizes = [0] * len(shape), list(shape)
    if shape:
        step = -(-shape[axis] // ways)
        offsets[axis] = min(rank * step, shape[axis])
        sizes[axis] = min(step, shape[axis] - offsets[axis])
    return offsets, sizes


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def torch_zip(pickled, storages=(), compression=zipfile.ZIP_STORED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", pickled)
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", data)
        archive.writestr("archive/version", "3\n")
    return out.getvalue()


def torch_bytes(value, compression=zipfile.ZIP_STORED):
    storages = []

    class Storage(tuple):
        pass

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            return tuple(item) if isinstance(item, Storage) else None

        def reducer_override(self, item):
            if not isinstance(item, T):
                return NotImplemented
            kind, count = named("torch", DTYPES[item.dtype][1]), len(item.data) // item.itemsize
            storage = Storage(("storage", kind, str(len(storages)), "cpu", count))
            storages.append(item.data)
            arguments = (storage, 0, item.shape, strides_of(item.shape), False, OrderedDict())
            return named("torch._utils", "_rebuild_tensor_v2"), arguments

    out = io.BytesIO()
    Pickler(out, protocol=2).dump(value)
    return torch_zip(out.getvalue(), storages, compression)


def torch_save(path, value, compression=zipfile.ZIP_STORED):
    write(path, torch_bytes(value, compression))


def leaves(value, path=()):
    """Flatten as DCP does: dicts, and lists of dicts."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from leaves(child, (*path, str(key)))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for position, child in enumerate(value):
            yield from leaves(child, (*path, position))
    else:
        yield path, value


def dcp(folder, state, metadata=".metadata", file_name="__{}_0.distcp", pack=None, aliases=0):
    """`pack` turns each item into a zstd frame. `aliases` more keys share the last key's description."""
    module = "torch.distributed.checkpoint.metadata"
    described, paths, stored, files = {}, {}, {}, {}

    def size(numbers):
        return Call(named("torch", "Size"), tuple(numbers))

    def store(rank, value, **index):
        name, item = file_name.format(rank), (pack or bytes)(torch_bytes(value))
        file = files.setdefault(name, bytearray())
        place = {"relative_path": name, "offset": len(file), "length": len(item)}
        if pack:
            place["transform_descriptors"] = ["stream.zstd/1"]
        where = instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", **place)
        stored[instance(module, "MetadataIndex", **index)] = where
        file += item

    for path, value in leaves(state):
        key = ".".join(map(str, path))
        paths[key] = path
        if not isinstance(value, T):
            described[key] = instance(module, "BytesStorageMetadata")
            store(0, value, fqn=key, index=None)
            continue
        chunks = []
        for number, (rank, offsets, sizes) in enumerate(value.chunks()):
            chunks.append(instance(module, "ChunkStorageMetadata", offsets=size(offsets), sizes=size(sizes)))
            store(rank, value.box(offsets, sizes), fqn=key, index=number, offset=size(offsets))
        layout = Call(named("torch.serialization", "_get_layout"), "torch.strided")
        fields = (named("torch", value.dtype), layout, False, Call(named(module, "_MEM_FORMAT_ENCODING"), 0), False)
        properties = named(module, "TensorProperties")
        properties.__getstate__ = lambda self: self.fields
        described[key] = instance(
            module,
            "TensorStorageMetadata",
            properties=instance(module, "TensorProperties", fields=fields),
            size=size(value.shape),
            chunks=chunks,
        )

    described |= {f"{key}{number}": described[key] for number in range(aliases)}
    for name, data in files.items():
        write(Path(folder, name), data)
    top = instance(module, "Metadata", state_dict_metadata=described, planner_data=paths, storage_data=stored)
    write(Path(folder, metadata), pickle.dumps(top, protocol=4))


def safetensors(path, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        begin, end = end, end + len(tensor.data)
        header[name] = {"dtype": DTYPES[tensor.dtype][2], "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    write(path, struct.pack("<Q", len(text)) + text + b"".join(tensor.data for tensor in tensors.values()))


def sparse_safetensors(path, shapes, ending=b"\0"):
    """float32 tensors of any size that take no disk: all zeros, but for the file's last bytes."""
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(end - len(ending), io.SEEK_CUR)
        file.write(ending)


def npy(path, tensor, order="<", fortran=False):
    code, _, _, descr = DTYPES[tensor.dtype]
    values = array.array(code, tensor.data)
    if fortran:
        rows, columns = tensor.shape
        values = array.array(code, (values[row * columns + column] for column in range(columns) for row in range(rows)))
    if order == ">":
        values.byteswap()
    text = repr({"descr": order + descr, "fortran_order": fortran, "shape": tensor.shape}).ljust(117) + "\n"
    write(path, b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + values.tobytes())


def raw(path, tensor):
    write(path, tensor.data)


def adam(parameter, start=0):
    """Adam's state for a parameter, cut like it."""
    moments = {name: T(parameter.shape, start=start, **parameter.cut) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": T([], [3]), **moments}


def adamw_group(params, **options):
    defaults = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
    return {**defaults, "decoupled_weight_decay": True, **options, "params": list(params)}


def training(model, stepped=(), **options):
    """What get_state_dict gives for AdamW, where only the parameters in `stepped` have had a gradient."""
    state = {name: adam(model[name]) for name in stepped}
    return {"model": model, "optim": {"state": state, "param_groups": [adamw_group(model, **options)]}}


def rewrite_zip(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(name, data))


def drop_key(path, key):
    """Rename a key in the pickle of a torch.save file, as if it had not been saved."""
    rewrite_zip(path, lambda name, data: data.replace(key.encode(), b"x" * len(key)) if name.endswith(".pkl") else data)


def advance_step(path, step):
    """Add one to each float32 step tensor of a torch.save file."""
    rewrite_zip(path, lambda _, data: struct.pack("<f", step + 1) if data == struct.pack("<f", step) else data)
