#!/usr/bin/env bats
# A checkpoint from a stranger runs nothing, and reaches nothing outside itself.

load helpers

NASTY='["x\x27); DROP TABLE tensors; --", "q\"uo\\te", "tab\there", "line\ncos\nsystem\n", "\x1b[2J\x1b]0;title\x07", "%s%n", "\x9b2J"]'

@test "a pickle's calls are never made" {
	forge 'import os; torch_save("a.pt", {"model": {"w": T([2])}, "hook": Call(os.mkdir, os.path.abspath("called"))})'
	mount_at mnt a.pt
	equal "$(floats mnt/model/w.bin)" "0 1"
	exits 0 jq . mnt/extra/hook.json
	says mkdir
	[[ ! -e called ]]
}

@test "a DCP's file names cannot lead outside it" {
	for name in ../outside.distcp sub/../../outside.distcp "$PWD/outside.distcp"; do
		forge "Path('ckpt/sub').mkdir(parents=True); dcp('ckpt', {'model': {'w': T([2])}}, file_name='$name')"
		[[ -s outside.distcp ]]
		refused ckptfs cat ckpt model/w.bin
		says outside.distcp 'outside( |$)|leaves|escape'
		refused ckptfs export ckpt export/dcp out
		rm -r ckpt outside.distcp
	done
}

@test "a DCP's files may lie in a subfolder" {
	forge 'dcp("ckpt", {"model": {"w": T([2])}}, file_name="data/__{}_0.distcp")'
	ckptfs export ckpt export/dcp out
	equal "$(ckptfs cat out model/w.bin | floats)" "0 1"
}

@test "a weight_map cannot lead outside the checkpoint" {
	forge 'safetensors("secret.safetensors", {"w": T([2])})'
	mkdir ckpt
	for name in ../secret.safetensors "$PWD/secret.safetensors"; do
		jq -n --arg name "$name" '{weight_map: {w: $name}}' >ckpt/model.safetensors.index.json
		refused ckptfs cat ckpt model/w.bin
		says secret.safetensors 'outside|leaves|escape'
	done
}

@test "DeepSpeed's latest cannot lead outside the checkpoint" {
	copy_case "$ZERO2" other
	mkdir ckpt
	for name in ../other/global_step3 "$PWD/other/global_step3"; do
		echo "$name" >ckpt/latest
		refused ckptfs ls ckpt
		says latest
	done
}

@test "no name makes export write outside OUT" {
	forge '
import os
names = ["../../../escaped", "..", ".", os.path.abspath("escaped")]
state = training({name: T([2]) for name in names}, stepped=names)
state[".."] = {"..": {"..": {"escaped": T([1])}}}
torch_save("a.pt", state)'
	mkdir -p deep/er/still
	for path in model optim extra export/{dcp,hf,universal}; do
		# A format that cannot hold such names may refuse them.
		ckptfs export a.pt "$path" "deep/er/still/${path#*/}" || [[ $? == 2 && $path == export/universal ]]
	done
	equal "$(find deep/er/still/model -type f | wc -l)" 4
	silent find "$SCRATCH" -regextype posix-extended -regex '.*/deep/er/still/(model|optim|extra|dcp|hf|universal)' -prune \
		-o \( -name 'escaped*' -o -path '*/deep/*' -type f \) -print
}

@test "a PATH cannot lead out of the tree" {
	echo secret >secret.txt
	copy_case "$FSDP"
	for path in ../secret.txt model/../../secret.txt export/dcp/../../../secret.txt "$PWD/secret.txt"; do
		refused ckptfs cat ckpt "$path"
		never_says '^secret$'
	done
}

@test "names stay text in SQL, TSV, JSON and generated files" {
	forge "names = $NASTY
dcp('ckpt', training({name: T([1], [n]) for n, name in enumerate(names)}))
Path('names.json').write_text(json.dumps(names))"
	ckptfs prime ckpt
	mount_at mnt ckpt
	equal "$(awk -F'\t' '{ print NF }' mnt/index.tsv | uniq -c | awk '{ print $1 }')" 29
	equal "$(sqlite3 "$(jq -r .index mnt/info.json)" "SELECT count(*) FROM tensors WHERE path LIKE 'model/%'")" 7
	equal "$(jq -c '.[0].params' mnt/param_groups.json)" "$(jq -c . names.json)"
	for command in ls stats; do
		equal "$(ckptfs $command --json ckpt | jq length)" 28
	done
	for path in export/{state.pt,dcp} views/dim0=2/export/dcp; do
		equal "$(ckptfs sum "mnt/$path")" "$(ckptfs sum ckpt)"
	done
	equal "$(ckptfs sum mnt/export/model.safetensors)" "$(ckptfs sum ckpt 'model/*')"
}

@test "names send no control codes to a terminal" {
	forge "names = $NASTY
dcp('ckpt', {'model': {name: T([1], [nan]) for name in names}}, file_name='\x1b[2J{}.distcp')
dcp('lost', {'model': {'w': T([1])}}, file_name='\x1b[2J{}.distcp')"
	rm lost/*.distcp
	{
		for command in ls stats check sum info; do
			on_terminal $command ckpt || true
		done
		on_terminal cat lost model/w.bin || true
		on_terminal cat lost problems.txt
	} >screen
	grep -q DROP screen
	exits 1 grep -a -e $'\e\\[2J' -e $'\e]0' -e $'\a' -e $'\xc2\x9b' screen
}

@test "the index and the overlay are private, whatever the umask" {
	umask 0
	mount_case "$UNPRIMED"
	head -c 20 /dev/zero >mnt/optim/aux_head.bias/exp_avg.bin
	silent find "$XDG_CACHE_HOME/ckptfs" "$XDG_DATA_HOME/ckptfs" -perm /077
	ckptfs prime --state state "$UNPRIMED/ckpt"
	silent find state -mindepth 1 -perm /077
}

@test "the mount gives others no more than the checkpoint does" {
	copy_case "$UNPRIMED"
	chmod -R go= ckpt
	mount_at mnt ckpt
	# With default_permissions, these modes are all that stands before other users under allow_other.
	equal "$(stat -c %u mnt)" "$EUID"
	silent find mnt -maxdepth 0 -perm /077
	silent find mnt ! -type l -perm /022
}
