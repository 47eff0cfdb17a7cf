#!/usr/bin/env bats
# Past a limit of src/base/limits.h, the refusal is quick, clear and cheap.

load helpers

# 1 GiB of address space. Sanitizers reserve terabytes, so they go without.
frugally() (
	[[ -n ${CKPTFS_SANITIZED:-} ]] || ulimit -v $((${GIB:-1} << 20))
	PATIENCE=60 ckptfs "$@" --threads 2
)

# refuses KIND FILE CAUSE
refuses() {
	python3 "$TOOLS/oversized.py" "$1" "$2"
	refused frugally ls "$2"
	says "$2" "$3"
	never_says 'out of memory|allocate'
}

@test "pickle: nesting" {
	refuses nesting bad.pt 'nest|deep'
}

@test "pickle: a value that holds itself is followed once" {
	python3 "$TOOLS/oversized.py" cycle bad.pt
	equal "$(frugally ls bad.pt | columns path)" model/w
	exits 0 frugally cat bad.pt extra/again.json
	says cycle
}

@test "pickle: objects on the stack" {
	refuses stack bad.pt 'stack|objects|values'
}

@test "pickle: objects in memory" {
	[[ -z ${CKPTFS_SANITIZED:-} ]] || skip "sanitizers cannot run under ulimit -v"
	refuses objects bad.pt 'more objects than this process has memory for'
	if [[ -n ${CKPTFS_SOAK_SECONDS:-} ]]; then # it takes 4 GiB to get there
		GIB=8 refused frugally ls bad.pt
		says bad.pt 'limit of 4 GiB'
	fi
}

@test "pickle: expansion through shared references" {
	refuses expansion bad.pt 'expan|shared'
	refuses expansion-of-values bad.pt 'expan|shared'
}

@test "pickle: a string longer than its file" {
	refuses string-length bad.pt 'short|truncated|ends|cut'
}

@test "pickle: a huge memo index costs nothing" {
	python3 "$TOOLS/oversized.py" memo-index bad.pt
	output=$(frugally cat bad.pt extra/value.json 2>&1) || true
	says '^7$|^ckptfs: .*bad.pt.*(memo|tensor)'
}

@test "pickle: decompressed size" {
	refuses unpacked-pickle bad.pt 'unpack|decompress|inflate|large'
}

@test "zstd: an item that unpacks to far more than its tensor" {
	python3 "$TOOLS/oversized.py" unpacked-item ckpt
	refused frugally cat ckpt model/w.bin
	says __0_0.distcp 'unpack|decompress|large'
}

@test "zip: the size of the directory" {
	refuses zip-directory bad.pt directory
}

@test "JSON: the size and the nesting of a safetensors header" {
	refuses header bad.safetensors 'large|limit|MiB'
	refuses header-nesting bad.safetensors 'nest|dep(th|ly)|deep'
}

@test "JSON and text: the size of an index, a names file and a view file" {
	mkdir ckpt
	echo '{"weight_map": {' | tee ckpt/model.safetensors.index.json >text.txt
	truncate -s 2G ckpt/model.safetensors.index.json text.txt
	refused frugally ls ckpt
	says index.json 'large|limit|MiB'
	for option in --names=text.txt --view=mine=text.txt; do
		refused frugally ls "$option" "$FIXTURES/torch-positional-state/ckpt"
		says text.txt 'large|limit|MiB'
	done
}

@test "axes: 16 are read, and 17 are not" {
	forge 'torch_save("a.pt", {"w": T([1] * 15 + [2])})'
	equal "$(frugally cat a.pt model/w.bin | floats)" "0 1"
	refuses axes bad.pt 'axes|dimensions'
}

@test "the size of a tensor" {
	refuses tensor-bytes bad.pt 'large|size|shape'
}

@test "pieces" {
	refuses pieces ckpt 'limit of 33554432 shards'
}

@test "pieces, multiplied by shared references" {
	refuses expansion-of-chunks ckpt 'shared references expand'
}

@test "the number of keys" {
	refuses keys bad.pt 'limit of 4194304 keys'
	refuses dcp-keys ckpt 'limit of 4194304 keys'
}

@test "the length of a key" {
	refuses key bad.pt 'key|name'
}

@test "a rank number in a file's name costs nothing" {
	python3 "$TOOLS/oversized.py" rank ckpt
	equal "$(frugally cat ckpt model/w.bin | floats)" "0 1"
}

@test "ranks in a view" {
	equal "$(frugally cat "$FSDP/ckpt" views/dim0=1048576/rank1048575/model/gate.weight.bin | wc -c)" 0
	for spec in dim0=1048577 dim0=2048,dim1=1024 flat=99999999999999999999 dim0=4294967296,dim1=4294967296; do
		refused frugally cat "$FSDP/ckpt" "views/$spec/rank0/index.tsv"
		says "$spec" 'ranks|1048576'
	done
}
