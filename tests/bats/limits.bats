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

stops_beside_a_model() {
	forge 'torch_save("ckpt/model.pt", {"a.weight": T([1])})'
	python3 "$TOOLS/oversized.py" "$1" ckpt/optimizer.pt
	for _ in first again; do
		refused frugally ls ckpt
		says optimizer.pt 'past the limit'
	done
}

@test "one file past a limit stops the reading of the others, and is not indexed as damage" {
	for_each stops_beside_a_model nesting stack expansion unpacked-pickle zip-directory axes key
}

@test "pickle: nesting" {
	refuses nesting bad.pt 'limit of 100 levels'
}

@test "pickle: a value that holds itself is followed once" {
	python3 "$TOOLS/oversized.py" cycle bad.pt
	equal "$(frugally ls bad.pt | columns path)" model/w
	exits 0 frugally cat bad.pt extra/again.json
	says cycle
}

@test "pickle: objects on the stack" {
	refuses stack bad.pt 'limit of 16 Mi values on its stack'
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
	refuses expansion bad.pt 'expand past the limit of 2 Mi values'
	refuses expansion-of-values bad.pt 'expand past the limit of 2 Mi values'
}

@test "pickle: a string longer than its file" {
	refuses string-length bad.pt 'cut short'
}

@test "pickle: a huge memo index, which no pickler writes" {
	refuses memo-index bad.pt 'memo number is out of sequence'
}

@test "pickle: decompressed size" {
	refuses unpacked-pickle bad.pt 'unpacks past .*limit'
}

@test "zstd: an item that unpacks to far more than its tensor" {
	python3 "$TOOLS/oversized.py" unpacked-item ckpt
	refused frugally cat ckpt model/w.bin
	says __0_0.distcp 'unpacks past .*limit'
}

@test "zip: the size of the directory" {
	refuses zip-directory bad.pt 'directory is past the limit of 512 MiB'
}

@test "JSON: the size and the nesting of a safetensors header" {
	refuses header bad.safetensors 'limit of 128 MiB'
	refuses header-nesting bad.safetensors 'nest|depth'
}

@test "JSON and text: the size of an index, a names file and a view file" {
	mkdir ckpt
	echo '{"weight_map": {' | tee ckpt/model.safetensors.index.json >text.txt
	truncate -s 2G ckpt/model.safetensors.index.json text.txt
	refused frugally ls ckpt
	says index.json 'limit of 128 MiB'
	for option in --names=text.txt --view=mine=text.txt; do
		refused frugally ls "$option" "$FIXTURES/torch-positional-state/ckpt"
		says text.txt 'limit of 128 MiB'
	done
}

@test "axes: 16 are read, and 17 are not" {
	forge 'torch_save("a.pt", {"w": T([1] * 15 + [2])})'
	equal "$(frugally cat a.pt model/w.bin | floats)" "0 1"
	refuses axes bad.pt 'limit of 16 axes'
}

@test "the size of a tensor" {
	refuses tensor-bytes bad.pt 'impossible shape'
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
	refuses key bad.pt 'limit of 4096 bytes'
	forge 'torch_save("ckpt/model.pt", {"a.weight": T([1])}); dcp("ckpt/optimizer_0", {"k" * 5000: T([1])})'
	refused frugally ls ckpt
	says .metadata 'limit of 4096 bytes'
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
