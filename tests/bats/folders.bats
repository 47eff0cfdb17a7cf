#!/usr/bin/env bats
# Untidy folders read like clean ones, in each format.

load helpers

CASES=("$FSDP" "$ZERO2" "$LLAMA" "$FIXTURES"/{colossalai-ddp-sharded,torch-rank-dtensors,dcp-accelerate})

# reads_cleanly CASE [CKPT]
reads_cleanly() {
	names_of "$1"
	mount_at mnt "${2:-ckpt}" "${NAMES[@]}"
	matches mnt "$1/expected.tsv"
	silent cat mnt/problems.txt
}

@test "every file is a symlink to a blob, as in the Hugging Face cache" {
	linked() {
		local file number=0
		copy_case "$1"
		mkdir blobs
		while read -r file; do
			mv "$file" blobs/$((++number))
			ln -sr blobs/$number "$file"
		done < <(find ckpt -type f | sort)
		reads_cleanly "$1"
	}
	for_each linked "${CASES[@]}"
}

@test "strays, ._ files and leftover temporaries lie about" {
	littered() {
		local file folder
		copy_case "$1"
		while read -r file; do
			printf '\0\5\26\7\0\2\0\0Mac OS X' >"${file%/*}/._${file##*/}"
			head -c 100 "$file" | tee "$file".{tmp,part,incomplete} "$file~" >"${file%/*}/.${file##*/}.Xy12Zq"
		done < <(find ckpt -type f | sort)
		for folder in $(find ckpt -type d | sort); do
			echo text | tee "$folder"/{README.md,.DS_Store,Thumbs.db,events.out.tfevents.1} >/dev/null
			mkdir "$folder"/{logs,.ipynb_checkpoints}
			mkfifo "$folder/control"
			ln -s . "$folder/loop"
			ln -s nowhere "$folder/wandb"
		done
		reads_cleanly "$1"
	}
	for_each littered "${CASES[@]}"
}

@test "a suffix is in any letter case" {
	mkdir torch
	cp "$FIXTURES/torch-param-names/ckpt/checkpoint.pt" torch/CHECKPOINT.PT
	reads_cleanly "$FIXTURES/torch-param-names" torch
	forge 'safetensors("weights/Model.SafeTensors", {"w": T([2])})'
	equal "$(ckptfs cat weights model/w.bin | floats)" "0 1"
}

@test "paths hold spaces, commas, quotes and any script" {
	name=$'run 7, lr=3e-4 \'a\' "b" \\ %s ?#* 模型 прогон \xff'
	mkdir "$name"
	copy_case "$UNPRIMED" "$name/$name"
	mount_at "$name/mnt, here" "$name/$name" --state "$name/state"
	touch "$name/mnt, here/optim/aux_head.bias"
	ln -s "$name/mnt, here" tree
	has_values tree "$UNPRIMED/expected.tsv"
	json_has tree/info.json '.counts.missing == 6'
	ckptfs export --state "$name/state" "$name/$name" export/dcp "$name/out"
	equal "$(ckptfs cat "$name/out" optim/aux_head.bias/step.bin | floats)" 0
	ckptfs unmount "$name/mnt, here"
}

@test "files have any mtime" {
	dated() {
		copy_case "$FSDP"
		find ckpt -exec touch -d "$1" {} +
		reads_cleanly "$FSDP"
		ckptfs export ckpt export/state.pt state.pt
		ckptfs diff ckpt state.pt
	}
	for_each dated @0 1960-01-01 2300-01-01
}

@test "latest, index JSON, names and view files have a BOM and CRLF" {
	copy_case "$ZERO2" zero2
	add_bom_and_crlf zero2/latest
	equal "$(ckptfs sum zero2)" "$(ckptfs sum "$ZERO2/ckpt")"

	case=$FIXTURES/colossalai-ddp-sharded
	copy_case "$case"
	cat "$case/param-names.txt" >names.txt
	printf 'only=model/*\ndim0=2\n' >spec.txt
	for file in ckpt/*.json names.txt spec.txt; do
		add_bom_and_crlf "$file"
	done
	mount_at mnt ckpt --names names.txt --view two=spec.txt
	matches mnt "$case/expected.tsv"
	cmp mnt/views/{@two,dim0=2}/rank1/model/embed.weight.bin
}
