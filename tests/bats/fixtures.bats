#!/usr/bin/env bats
# Every real checkpoint in tests/fixtures, against the values that its framework held.

load helpers

reads_as_expected() {
	local expected step
	mount_case "$1"
	for expected in "$1"/expected*.tsv; do
		step=${expected##*/expected}
		step=${step%.tsv}
		matches "mnt/${step#-}" "$expected"
	done
}

# A state may go unnamed, but whatever has a name has that name's value.
never_misnames() {
	local trees=(mnt) expected=$1/expected.tsv
	[[ -e $expected ]] || trees=(mnt/4) expected=$1/expected-4.tsv
	mount_at mnt "$1/ckpt"
	columns origin path <"${trees[0]}/index.tsv" | sed -nE 's,^saved ((model|optim)/[^#].*),\1,p' >named
	awk -F'\t' 'NR == FNR { named[$0]; next } $1 in named' named "$expected" >named.tsv
	equal "$(wc -l <named.tsv)" "$(wc -l <named)"
	has_values "${trees[0]}" named.tsv
	# Nothing is hidden for want of a name.
	find "${trees[0]}/" -name '*.npy' | sed 's/npy$/bin/' | xargs -d'\n' sha256sum | cut -c-64 | sort -u >served
	silent comm -23 <(cut -f4 "$expected" | sort -u) served
}

@test "DCP" {
	for_each reads_as_expected "$FIXTURES"/dcp-*
}

@test "torch.save and safetensors" {
	for_each reads_as_expected "$FIXTURES"/{torch,safetensors}-*
}

@test "DeepSpeed" {
	for_each reads_as_expected "$FIXTURES"/deepspeed-*
}

@test "ColossalAI, TorchRec, torch_xla, torchtitan, Megatron and any other" {
	mapfile -t cases < <(printf '%s\n' "$FIXTURES"/*/ | grep -Ev '/(dcp|torch|safetensors|deepspeed)-[^/]*/$')
	for_each reads_as_expected "${cases[@]%/}"
}

@test "without --names, no state has a wrong name" {
	cases=("$FIXTURES"/*/param-names.txt)
	for_each never_misnames "${cases[@]%/*}"
}
