#!/usr/bin/env bats
# info, ls and cat, which need no mount.

load helpers

@test "info summarises, and --json is info.json" {
	exits 0 ckptfs info "$FSDP/ckpt"
	says dcp adamw
	mount_case "$FSDP"
	equal "$(ckptfs info --json "$FSDP/ckpt" | jq -S .)" "$(jq -S . mnt/info.json)"
}

@test "ls in a pipe is index.tsv" {
	mount_case "$FSDP"
	ckptfs ls "$FSDP/ckpt" | cmp - mnt/index.tsv
}

@test "ls on a terminal is aligned" {
	on_terminal ls "$FSDP/ckpt" 'model/layers.0*' model/freqs >table
	exits 1 grep $'\t' table
	equal "$(awk '/float32/ { print index($0, "float32") }' table | uniq -c | awk '{ print $1 }')" 4
}

@test "ls --json gives an object for each row" {
	ckptfs ls --json "$FSDP/ckpt" >rows.json
	json_has rows.json 'length == 43'
	json_has rows.json '.[] | select(.path == "model/gate.weight") | .dtype == "float32" and .bytes == 72'
}

@test "a GLOB is fnmatch on the path, with * crossing /" {
	equal "$(ckptfs ls "$FSDP/ckpt" '*gate*' | columns path | xargs)" \
		"model/gate.weight $(echo optim/gate.weight/{exp_avg,exp_avg_sq,step})"
	equal "$(ckptfs ls "$FSDP/ckpt" 'model/layers.[1-9].w?.weight' model/freqs 'model/fre*' | columns path | xargs)" \
		"model/freqs model/layers.1.w1.weight model/layers.1.w2.weight"
}

@test "cat gives any file of the tree" {
	mount_case "$FSDP"
	for path in index.tsv param_groups.json problems.txt optim/gate.weight/exp_avg.{npy,bin,safetensors,pt} \
		views/dim0=3/rank1/model/gate.weight.npy export/state.pt export/dcp/.metadata; do
		ckptfs cat "$FSDP/ckpt" "$path" | cmp - "mnt/$path"
	done
}

@test "cat refuses a folder" {
	refused ckptfs cat "$FSDP/ckpt" model
	says model 'folder|directory'
}

@test "a full standard output is a failure" {
	to_full_device() {
		ckptfs "$@" >/dev/full
	}
	refused to_full_device cat "$FSDP/ckpt" model/gate.weight.npy
	says "No space"
	refused to_full_device ls "$FSDP/ckpt"
	says "No space"
}

@test "CKPT may be one file" {
	mount_at mnt "$FIXTURES/torch-lightning/ckpt/epoch=0-step=3.ckpt"
	matches mnt "$FIXTURES/torch-lightning/expected.tsv"
}

@test "what is not a checkpoint gets an error that says what was looked for" {
	mkdir empty
	echo "some notes" >notes.txt
	for command in info ls stats check sum prime revert; do
		refused ckptfs "$command" empty
		says empty '\.metadata|DCP' safetensors
	done
	refused ckptfs ls notes.txt
	says notes.txt 'torch|safetensors'
	refused ckptfs ls absent
	says absent "No such file"
}

@test "a checkpoint that may not be read is refused with the cause" {
	copy_case "$FSDP"
	chmod 0 ckpt/.metadata
	refused unprivileged ls ckpt
	says '\.metadata' "Permission denied"
}

@test "an error goes to standard error alone" {
	local status=0
	ckptfs ls absent >out 2>err || status=$?
	[[ $status == 2 && ! -s out && -s err ]]
}
