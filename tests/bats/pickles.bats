#!/usr/bin/env bats
# Tensors that are kept in unusual ways: in subclasses, tars, older pickles and odd safetensors headers.

load helpers

SUBCLASS='
def subclass(module, name, shape, **state):
    kind = named(module, name)
    given = (kind, named("torch", "float32"), shape, strides_of(shape), 0)
    wrap = named("torch._utils", "_rebuild_wrapper_subclass")
    return Call(named("torch._tensor", "_rebuild_from_type_v2"), wrap, kind, given, state)

def dtensor(local, shape, rank, axis=0):
    mesh = instance("m", "DeviceMesh", mesh=T([2]), _coordinate_on_dim=[rank])
    spec = instance("m", "DTensorSpec", mesh=mesh, placements=[instance("m", "Shard", dim=axis)])
    return subclass("m", "DTensor", shape, _local_tensor=local, _spec=spec)

def ranks(module, name, axis=0):
    for rank in range(2):
        parts = {"codes": T([2, 2], start=4 * rank), "scale": T([2], start=2 * rank), "qmap": T([3]), "signed": True}
        whole = (2, 4) if axis else (4, 2)
        weight = dtensor(subclass(module, name, (2, 2), **parts), whole, rank, axis)
        torch_save(f"ckpt/model_world_size_2_rank_{rank}.pt", {"a.bias": T([1]), "a.weight": weight})
'

TAR='
import tarfile
def tar(path, members, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            if name.startswith("huge"):
                member.pax_headers = {"size": str(len(data))}
            archive.addfile(member, io.BytesIO(data))
weights = torch_bytes({"a.weight": T([3])})
'

HEADER='
def header(text, data):
    write("a.safetensors", struct.pack("<Q", len(text)) + text.encode() + data)
A = {"a.weight": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
'

values() {
	ckptfs cat "$1" "$2.bin" | numbers f4
}

paths() {
	ckptfs ls "$1" | columns path | xargs
}

@test "subclass: the shards of an 8-bit state are joined, part by part" {
	forge "$SUBCLASS"'ranks("torchao.optim", "OptimState8bit")'
	equal "$(values ckpt model/a.weight.codes)" "0 1 2 3 4 5 6 7"
	equal "$(values ckpt model/a.weight.scale)" "0 1 2 3"
	equal "$(values ckpt model/a.weight.qmap)" "0 1 2"
}

@test "subclass: scales of blocks are not joined across columns" {
	forge "$SUBCLASS"'ranks("torchao.optim", "OptimState8bit", axis=1)'
	equal "$(values ckpt model/a.weight.codes)" "0 1 4 5 2 3 6 7"
	refused ckptfs cat ckpt model/a.weight.scale.bin
	exits 0 ckptfs cat ckpt problems.txt
	says 'part of a.weight.scale lies'
}

@test "subclass: the shards of an unknown class stay apart" {
	forge "$SUBCLASS"'ranks("other", "Packed")'
	refused ckptfs cat ckpt model/a.weight.codes.bin
	equal "$(values ckpt extra/model_world_size_2/rank1/a.weight/codes)" "4 5 6 7"
}

@test "subclass: one inside another, and one that is saved twice" {
	forge "$SUBCLASS"'
weight = subclass("q", "Affine", (2,), impl=subclass("q", "Plain", (2,), data=T([2]), scale=T([1])), bits=8)
torch_save("a.pt", {"a.bias": T([1]), "a.weight": weight, "b.weight": weight})'
	equal "$(paths a.pt)" \
		"model/a.bias model/a.weight.impl.data model/a.weight.impl.scale model/b.weight.impl.data model/b.weight.impl.scale"
}

@test "subclass: an export makes it again, says that it has only parts, or is refused" {
	exits 0 ckptfs export "$FIXTURES/torch-torchao-adamw8bit/ckpt" export/optimizer.pt optimizer.pt
	never_says 'cannot give|only the parts'
	ckptfs ls optimizer.pt | grep -F exp_avg_sq.codes
	grep -qa OptimState8bit optimizer.pt
	copy_case "$FIXTURES/torch-torchao-int8"
	echo '{}' >ckpt/config.json
	exits 0 ckptfs export ckpt export/model.safetensors model.safetensors
	says 'only the parts' Int8Tensor
	refused ckptfs export ckpt export/hf hf
	says Int8Tensor inexact
}

@test "paths of release 0.1 still open, and are not listed" {
	mount_case "$FIXTURES/torch-torchao-adamw8bit"
	cmp "mnt/optim/0.weight/exp_avg.\$args.3.codes.bin" mnt/optim/0.weight/exp_avg.codes.bin
	silent find mnt/optim -name '*args*'
	forge 'buffers = {"_buffers": {"table": T([2])}, "_non_persistent_buffers_set": {"table"}}
torch_save("a.pt", instance("m", "Net", _parameters={"weight": T([1])}, _modules={}, **buffers))'
	mount_at module a.pt
	equal "$(numbers f4 <module/model/table.bin)" "0 1"
	silent find module/model -name 'table*'
}

reads_tar() {
	forge "$TAR"'tar("a.nemo", {"d" * 150 + "/config": b"{}", "huge.ckpt": weights}, format=tarfile.'"$1"'_FORMAT)'
	equal "$(values a.nemo model/a.weight)" "0 1 2"
}

@test "tar: each dialect" {
	for_each reads_tar USTAR PAX GNU
}

@test "tar: one with several checkpoints is to be unpacked, and a short one restored" {
	forge "$TAR"'tar("a.pth.tar", {"0/a.ckpt": weights, "1/a.ckpt": weights})'
	refused ckptfs ls a.pth.tar
	says 'is a tar' 'unpack it'
	never_says restore
	head -c 700 a.pth.tar >short.pth.tar
	refused ckptfs ls short.pth.tar
	says 'cut short' restore
}

@test "tar: another program's beside a checkpoint is passed over" {
	mkdir ckpt
	forge "$TAR"'
write("ckpt/model.pt", weights)
tar("ckpt/backup.tar", {"model.pt": weights})
tar("ckpt/both.nemo", {"0/a.ckpt": weights, "1/a.ckpt": weights})'
	equal "$(ckptfs ls ckpt '*' | columns path)" model/a.weight
	exits 0 ckptfs check ckpt
}

@test "safetensors: white space, a NUL and a repeated key in the header" {
	forge "$HEADER"'header(" " * 100 + r"""{"__metadata__":{"k":"\u0000","k":"2"},""" + json.dumps(A)[1:], T([3]).data)'
	equal "$(values a.safetensors model/a.weight)" "0 1 2"
	exits 0 ckptfs check a.safetensors
}

shows_bytes() {
	forge "$HEADER"'
odd = {"b.weight": {"dtype": "'"${1%:*}"'", "shape": '"${1#*:}"', "data_offsets": [12, 15]}}
header(json.dumps(A | odd), T([3]).data + b"abc")'
	exits 0 ckptfs check a.safetensors
	says 'b.weight: is not a dense tensor'
	equal "$(ckptfs cat a.safetensors "extra/b.weight/\$bytes.bin")" abc
}

@test "safetensors: elements of less than a byte that torch cannot hold" {
	for_each shows_bytes 'F6_E2M3:[4]' 'F4:[2,3]'
}

@test "safetensors: a dropped name is a tie unless the file suggests a slice" {
	forge "$HEADER"'
A["c.bias"] = {"dtype": "F32", "shape": [1], "data_offsets": [12, 16]}
header(json.dumps(A | {"__metadata__": {"b.weight": "a.weight", "c.weight": "a.weight"}}), T([4]).data)'
	equal "$(paths a.safetensors)" "model/a.weight model/b.weight model/c.bias"
	exits 0 ckptfs cat a.safetensors problems.txt
	says 'b.weight is shown as tied' 'c.weight is a part of a.weight'
}

@test "safetensors: a header or an index of empty objects takes little memory" {
	[[ -z ${CKPTFS_SANITIZED:-} ]] || skip "sanitizers cannot run under ulimit -v"
	forge "$HEADER"'
empty = "[" + "{}," * (4 << 20) + "{}]"
header("{\"__metadata__\":{\"k\":" + empty + "}," + json.dumps(A)[1:], T([3]).data)
write("model.safetensors.index.json", ("{\"k\":" + empty + ",\"weight_map\":{\"a.weight\":\"a.safetensors\"}}").encode())'
	equal "$(ulimit -v $((768 << 10)) && ckptfs ls . --threads 2 | columns path)" model/a.weight
}

stops_reading() {
	forge 'torch_save("ckpt/model.pt", {"a.weight": T([1])})
write("ckpt/scheduler.pt", torch_zip(b"\x80\2" + '"$1"' + b"."))'
	refused ckptfs ls ckpt
	says scheduler.pt 'past the limit'
}

@test "a pickle past a limit stops the reading, and is not taken for damage" {
	for_each stops_reading 'b"N" * (17 << 20)' 'b"(" * (17 << 20)' 'b"cm\n" + b"a" * 5000 + b"\n"'
}

@test "an option whose name is not UTF-8 is left out of an export, which says so" {
	forge 'import pickle
group = pickle.dumps({"state": {}, "param_groups": [{"lr": 0.5, "odd": 1, "params": [0]}]}, 2)
torch_save("ckpt/model.pt", {"a.weight": T([1])})
write("ckpt/optimizer.pt", torch_zip(group.replace(b"odd", b"od\xff")))'
	for name in state.pt optimizer.pt; do
		exits 0 ckptfs export ckpt export/$name $name
		says 'not UTF-8'
	done
	ckptfs cat state.pt param_groups.json >groups.json
	json_has groups.json 'map(keys) == [["lr", "params"]]'
}
