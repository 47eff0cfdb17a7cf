#!/usr/bin/env bats
# A seed that ckptfs refuses would leave its reader unfuzzed.

load helpers

@test "each seed of the checkpoint fuzzer is a sound checkpoint of its format" {
	python3 "$ROOT/tests/fuzz/make_seeds.py" made
	for checkpoint in made/checkpoints/*; do
		name=${checkpoint##*/}
		ckptfs check "$checkpoint"
		ckptfs ls "$checkpoint" model/w
		exits 0 ckptfs info "$checkpoint"
		says "format.*${name%%_*}"
		case $name in
		*optimizer | *names | *ids | colossalai | deepspeed*) ckptfs ls "$checkpoint" 'optim/w/*' ;;
		esac
	done
}

has_weights() {
	local file=a.pt
	[[ $1 != */safetensors/* ]] || file=a.safetensors
	cp "$1" $file
	ckptfs check $file
	ckptfs ls $file 'model/*'
}

@test "each seed that is one file of tensors is sound" {
	local seeds=$ROOT/tests/fuzz/seeds
	for_each has_weights "$seeds"/{tar,zip,safetensors}/* "$seeds"/unfold/{legacy-*,torchscript-*,numpy-*[1-5]}
}

@test "the replay fails if it has no input, or one that its target cannot use" {
	local replay=$CKPTFS_BUILD/tests/fuzz/fuzz-checkpoint
	mkdir inputs
	exits 1 "$replay" inputs
	printf '==> a.pt\ndamaged' >inputs/usable
	exits 0 "$replay" inputs
	echo 'no files' >inputs/unusable
	exits 1 "$replay" inputs
	says 'cannot use'
}
