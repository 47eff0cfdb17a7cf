#!/usr/bin/env bats
# Each kind of damage, in each format: it is named for what it is, and costs only what it must.

load helpers

# case:file. Each file holds a part of its checkpoint.
SHARDS=(
	dcp-fsdp2-adamw:__2_0.distcp
	deepspeed-zero2-bf16:global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt
	safetensors-llama-index:model-00002-of-00003.safetensors
	colossalai-ddp-sharded:pytorch_model-00002.bin
	torch-rank-dtensors:optim_world_size_4_rank_3.pt
)

lfs_pointer() {
	printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 12345\n' 7 >"$1"
}

error_page() {
	printf '<!DOCTYPE html>\n<html><head><title>403 Forbidden</title></head><body>Denied</body></html>\n' >"$1"
}

dangle() {
	ln -sf ../blobs/gone "$1"
}

empty() {
	: >"$1"
}

# As when space was reserved, but the data never came.
zero_tail() {
	local size
	size=$(stat -c %s "$1")
	halve "$1"
	truncate -s "$size" "$1"
}

make_fifo() {
	rm "$1"
	mkfifo "$1"
}

# Applies $HARM to the shard, and looks for $CAUSE beside its name.
survives() {
	local case=$FIXTURES/${1%:*} file=${1#*:}
	copy_case "$case"
	"$HARM" "ckpt/$file"
	names_of "$case"
	mount_at mnt ckpt "${NAMES[@]}"
	serves_no_wrong_byte "$case/expected.tsv"
	problems_say "${file##*/}.*($CAUSE)"

	# Whatever has no piece in that file is intact.
	sqlite3 "$(ckptfs info --json "${NAMES[@]}" "$case/ckpt" | jq -r .index)" "SELECT path FROM tensors
		WHERE path NOT LIKE 'extra/%' EXCEPT SELECT path FROM shards WHERE file LIKE '%${file##*/}'" | sort >intact
	[[ -s intact ]]
	silent comm -23 intact served
	exits 1 ckptfs check "${NAMES[@]}" ckpt
	says "${file##*/}"
}

@test "a deleted shard" {
	HARM=rm CAUSE='missing|No such file|lost' for_each survives "${SHARDS[@]}"
}

@test "a short shard" {
	HARM=halve CAUSE='short|truncated|cut' for_each survives "${SHARDS[@]}"
}

@test "an empty shard" {
	HARM=empty CAUSE='empty|\b0 bytes' for_each survives "${SHARDS[@]}"
}

@test "a shard with a tail of zeros" {
	# safetensors has nothing after its data by which to tell.
	HARM=zero_tail CAUSE=zero for_each survives "${SHARDS[@]:0:2}" "${SHARDS[@]:3}"
}

@test "a dangling link for a shard" {
	HARM=dangle CAUSE='link' for_each survives "${SHARDS[@]}"
}

@test "a Git LFS pointer for a shard" {
	HARM=lfs_pointer CAUSE=LFS for_each survives "${SHARDS[@]}"
}

@test "an error page for a shard" {
	HARM=error_page CAUSE='HTML|web page|error page' for_each survives "${SHARDS[@]}"
}

@test "a FIFO for a shard" {
	HARM=make_fifo CAUSE='regular|not a file|FIFO|pipe' for_each survives "${SHARDS[@]}"
}

@test "damage to the only file is refused, with the cause" {
	is_refused() {
		local file
		mkdir dcp torch safetensors
		cp "$FSDP"/ckpt/{.metadata,*.distcp} dcp
		cp "$FIXTURES/torch-param-names/ckpt/checkpoint.pt" torch
		cp "$FIXTURES/safetensors-hf-trainer/ckpt/model.safetensors" safetensors
		chmod -R u+w dcp torch safetensors
		for file in dcp/.metadata torch/checkpoint.pt safetensors/model.safetensors; do
			"${1%%:*}" "$file"
			refused ckptfs ls "${file%/*}"
			says "${file#*/}.*(${1#*:})"
		done
	}
	for_each is_refused lfs_pointer:LFS 'error_page:HTML|web page|error page' 'empty:empty|\b0 bytes' dangle:link
}

@test "an interrupted save is named as one" {
	copy_case "$FSDP"
	mv ckpt/.metadata ckpt/.metadata.tmp
	refused ckptfs ls ckpt
	says '\.metadata' 'interrupt|finish|in progress|incomplete'
}

@test "only the reads that need a lost shard give EIO" {
	forge 'w = T([4, 65536], seed=1, ways=4); dcp("ckpt", {"model": {"w": w}}); raw("w.bin", w)'
	rm ckpt/__2_0.distcp
	mount_at mnt ckpt
	for rank in 0 1 3; do
		part=(bs=256k "skip=$rank" count=1 status=none)
		cmp <(dd if=mnt/model/w.bin "${part[@]}") <(dd if=w.bin "${part[@]}")
	done
	fails dd if=mnt/model/w.bin of=/dev/null bs=256k skip=2 count=1
	says "Input/output error"
	equal "$(xattr origin mnt/model/w.npy)" damaged
	json_has mnt/info.json '.counts.damaged == 1'
}

@test "a replica stands in for a lost copy" {
	case=$FIXTURES/dcp-rank-local-metadata
	copy_case "$case"
	rm ckpt/__0_0.distcp
	mount_at mnt ckpt
	has_values mnt <(grep ^model/freqs "$case/expected.tsv")
}

@test "a tensor that is larger than its storage is never served" {
	forge 'torch_save("a.pt", {"sound": T([2]), "liar": T([100], data=bytes(8)), "next": T([200])})'
	mount_at mnt a.pt
	fails cat mnt/model/liar.bin
	equal "$(floats mnt/model/sound.bin)" "0 1"
	problems_say 'a.pt.*storage'
}
