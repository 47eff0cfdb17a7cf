#!/usr/bin/env bats
# A folder that cannot be listed is never taken as empty.

load helpers

@test "an optimizer's folder that cannot be listed is damage, and that is not cached" {
	forge '
dcp("ckpt/pytorch_model_fsdp_0", {"model": {"w": T([4])}})
dcp("ckpt/optimizer_0", {"optimizer": {"state": {"w": {"exp_avg": T([4])}}}})'
	for mode in 000 111 444; do
		chmod $mode ckpt/optimizer_0
		exits 1 unprivileged check ckpt
		says 'optimizer_0.*Permission denied'
		refused unprivileged export ckpt export/state.pt out.pt
		says optimizer_0
		unprivileged export ckpt export/model.safetensors "out$mode.safetensors"
		chmod 755 ckpt/optimizer_0
		unprivileged check ckpt
		equal "$(unprivileged cat ckpt optim/w/exp_avg.bin | floats)" "0 1 2 3"
	done
	rm -r cache
	chmod 000 ckpt/optimizer_0
	exits 1 unprivileged check ckpt
	silent find cache -name 'index*.sqlite'
}

@test "so is one parameter's folder of a universal checkpoint" {
	copy_case "$FIXTURES/deepspeed-universal-from-zero2"
	chmod 111 ckpt/*/zero/head.bias
	exits 1 unprivileged check ckpt
	says 'zero/head.bias.*cannot be listed'
	refused unprivileged export ckpt export/model.safetensors out.safetensors
	says head.bias
}

@test "the tag that latest names must be listable" {
	copy_case "$ZERO2"
	cp "$LLAMA"/ckpt/* ckpt
	chmod 000 ckpt/global_step*
	refused unprivileged ls ckpt
	says 'global_step.*cannot be listed'
}

@test "a step that cannot be listed is shown, so that an older one is not taken for the last" {
	mkdir run
	cp -r "$ZERO2"/ckpt/global_step* run/global_step1
	cp -r run/global_step1 run/global_step2
	mkdir -m 000 run/lost+found
	chmod 000 run/global_step2
	unprivileged mount run mnt
	equal "$(find mnt -mindepth 1 -maxdepth 1 -type d -printf '%f\n' | sort | xargs)" "global_step1 global_step2"
	exits 0 cat mnt/global_step2/problems.txt
	says 'Permission denied'
}

@test "a forbidden folder that is no part of the checkpoint does no harm" {
	for case in "$FSDP" "$LLAMA" "$ZERO2"; do
		rm -rf ckpt
		copy_case "$case"
		mkdir -m 000 ckpt/lost+found ckpt/logs2
		unprivileged check ckpt
	done
	for name in model.pt net.pt; do
		mkdir "in-$name"
		forge "torch_save('in-$name/$name', {'w': T([2])})"
		mkdir -m 000 "in-$name/lost+found" "in-$name/logs2"
		equal "$(unprivileged ls "in-$name" | columns path)" model/w
	done
}
