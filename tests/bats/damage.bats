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

# same_sums A B GLOB...
same_sums() {
	equal "$(ckptfs sum "$2" "${@:3}")" "$(ckptfs sum "$1" "${@:3}")"
}

# The ids are not named, so that a shifted one would show.
keeps_all_without_index() {
	copy_case "$FIXTURES/$1"
	find ckpt -name '*.index.json' -exec "$HARM" {} +
	equal "$(ckptfs sum --no-infer ckpt model optim)" "$(ckptfs sum --no-infer "$FIXTURES/$1/ckpt" model optim)"
	equal "$(ckptfs cat ckpt param_groups.json)" "$(ckptfs cat --no-infer "$FIXTURES/$1/ckpt" param_groups.json)"
	exits 1 ckptfs check ckpt
	says 'no index\.json'
	refused ckptfs export ckpt export/model.safetensors out
}

@test "ColossalAI's shards without their index are still one model and one optimizer" {
	for tool in rm shred; do
		HARM=$tool for_each keeps_all_without_index colossalai-{async-safetensors,ddp-sharded,hybrid-pp2-tp2}
	done
}

@test "numbered files that do not start at one are the steps of a run" {
	mkdir run
	forge 'for n in (100, 200): safetensors(f"run/model-{n:05}.safetensors", {"w": T([2], start=n)})'
	equal "$(ckptfs cat run model-00200.safetensors/model/w.bin | floats)" "200 201"
}

@test "a save that has no index yet is left out of its run" {
	mkdir run
	for step in 1 2; do copy_case "$FIXTURES/colossalai-ddp-sharded" run/step$step; done
	rm run/step2/pytorch_optim.bin.index.json
	mount_at mnt run
	equal "$(ls mnt)" step1
}

@test "two ranks from different steps give no mixture" {
	copy_case "$FIXTURES/deepspeed-pipeline-bf16"
	forge 'advance_step("ckpt/global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", 2)'
	refused ckptfs cat ckpt optim/1.down.bias/exp_avg.bin
	says 'step count' 'no majority'
}

@test "DeepSpeed: the loss of all expert files, or of all optimizer files" {
	copy_case "$FIXTURES/deepspeed-moe-zero2"
	rm ckpt/*/layer_*
	exits 1 ckptfs check ckpt
	says 'expert.*may be lost'
	refused ckptfs export ckpt export/model.safetensors out
	copy_case "$ZERO2" weights
	rm weights/*/*optim_states.pt
	exits 1 ckptfs check weights
	says 'optim_states.pt: all are missing'
	same_sums "$ZERO2/ckpt" weights model
}

@test "universal: swapped model files, a stranger's state, a lost step, a lost model file" {
	copy_case "$FIXTURES/deepspeed-universal-from-zero3" swapped
	(cd swapped/global* && mv zero_pp_rank_1_* t && mv zero_pp_rank_2_* zero_pp_rank_1_mp_rank_00_model_states.pt &&
		mv t zero_pp_rank_2_mp_rank_00_model_states.pt)
	refused ckptfs cat swapped model/pos.weight.bin
	says swapped

	local case=$FIXTURES/deepspeed-universal-from-zero2
	copy_case "$case"
	cp ckpt/*/zero/blocks.0.down.bias/exp_avg.pt ckpt/*/zero/blocks.0.down.weight/
	rm ckpt/*/zero/blocks.0.down.bias/step.pt
	exits 1 ckptfs check ckpt
	says 'down.weight/exp_avg.pt.*another parameter' 'down.bias/step.pt.*missing'
	refused ckptfs cat ckpt optim/blocks.0.down.weight/exp_avg.bin
	same_sums "$case/ckpt" ckpt 'optim/*/exp_avg_sq'

	copy_case "$case" headless
	rm headless/*/mp_rank_*
	same_sums "$case/ckpt" headless 'optim/*/exp_avg'
	exits 1 ckptfs check headless
	says 'mp_rank_00_model_states.pt.*missing'
}

@test "sum and stats of everything fail when a lost file has taken tensors" {
	copy_case "$LLAMA"
	rm ckpt/model-00002*
	for command in sum stats; do
		refused ckptfs "$command" ckpt
		says model-00002
	done
}

ignores_copy() {
	local case=$FIXTURES/${1%%:*} pair=${1#*:}
	copy_case "$case"
	cp "ckpt/${pair%:*}" "ckpt/${pair#*:}"
	same_sums "$case/ckpt" ckpt
	exits 0 ckptfs check ckpt
}

@test "a spare copy of a file is passed over" {
	for_each ignores_copy safetensors-hf-trainer:optimizer.pt:optimizer{_old,' (1)',' - Copy'}.pt \
		'torch-rank-dtensors:optim_world_size_4_rank_3.pt:optim_world_size_4_rank_3 (1).pt' \
		'safetensors-llama-index:model-00003-of-00003.safetensors:model-00003-of-00003 copy.safetensors'
}

@test "a second optimizer's ids are explained" {
	copy_case "$FIXTURES/safetensors-hf-trainer"
	cp ckpt/optimizer.pt ckpt/optimizer_2024.pt
	exits 0 ckptfs cat ckpt problems.txt
	says 'optimizer_2024.*another optimizer.*--optim-key'
}

reads_capitals() {
	local case=$FIXTURES/${1%:*} suffix=${1#*:} file
	copy_case "$case"
	while read -r file; do
		mv "$file" "${file%.*}.${suffix^^}"
	done < <(find ckpt -name "*.$suffix")
	for _ in fresh indexed; do
		same_sums "$case/ckpt" ckpt model optim
	done
}

@test "a suffix in capitals is found from the metadata or index that names it" {
	for_each reads_capitals dcp-fsdp2-adamw:distcp colossalai-async-safetensors:safetensors colossalai-ddp-sharded:bin \
		deepspeed-universal-from-zero2:pt
}

@test "a shard that the index does not list is named" {
	copy_case "$FIXTURES/colossalai-ddp-sharded"
	cp ckpt/pytorch_model-0000{3,4}.bin
	exits 0 ckptfs check ckpt
	says 'pytorch_model-00004.bin.*index does not list'
}

@test "ZeRO-3 without any optimizer file names those files" {
	copy_case "$FIXTURES/deepspeed-zero3-subgroups"
	rm ckpt/*/*optim_states.pt
	exits 0 ckptfs info ckpt
	says 'optim_states.pt: all are missing'
}
