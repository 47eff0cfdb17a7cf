#!/usr/bin/env bats
# A folder of many checkpoints.

load helpers

setup() {
	common_setup
	mkdir run
	copy_case "$FSDP" run/step-1000
	copy_case "$UNPRIMED" run/step-2000
}

lists() {
	[[ $(listing mnt) == *"$1"* ]]
}

lacks() {
	! lists "$1"
}

@test "each step is a tree, indexed on first use" {
	indexes() {
		find . -path ./mnt -prune -o -type f -exec grep -l '^SQLite format' {} + | grep -c ^./cache || true
	}
	mount_at mnt run
	equal "$(cd mnt && echo step-*)" "step-1000 step-2000"
	equal "$(indexes)" 0
	matches mnt/step-1000 "$FSDP/expected.tsv"
	equal "$(indexes)" 1
	matches mnt/step-2000 "$UNPRIMED/expected.tsv"
}

@test "a save in progress is left out until it is complete" {
	mount_at mnt run
	copy_case "$FSDP" saving
	mv saving/.metadata saving/.metadata.tmp
	mv saving run/step-3000
	lacks step-3000
	[[ ! -e mnt/step-3000 ]]
	mv run/step-3000/.metadata.tmp run/step-3000/.metadata
	wait_until lists step-3000
	wait_until test -e mnt/step-3000
	matches mnt/step-3000 "$FSDP/expected.tsv"
}

@test "a deleted step goes away" {
	mount_at mnt run
	matches mnt/step-1000 "$FSDP/expected.tsv"
	rm -r run/step-1000
	wait_until lacks step-1000
	wait_until test ! -e mnt/step-1000
	matches mnt/step-2000 "$UNPRIMED/expected.tsv"
}

@test "a broken step and stray folders cost only themselves" {
	mkdir run/logs
	echo "loss 2.5" >run/logs/train.log
	halve run/step-1000/.metadata
	mount_at mnt run
	lacks logs
	fails cat mnt/step-1000/model/gate.weight.bin
	matches mnt/step-2000 "$UNPRIMED/expected.tsv"
}

@test "a step has views and exports, and shares its overlay with the step alone" {
	mount_at mnt run
	touch mnt/step-2000/optim/aux_head.bias
	equal "$(floats mnt/step-2000/views/dim0=2/rank1/optim/aux_head.bias/exp_avg.bin)" "0 0"
	equal "$(ckptfs ls run/step-2000 optim/aux_head.bias/step | columns origin)" primed
	ckptfs cat run/step-2000 export/state.pt | cmp - mnt/step-2000/export/state.pt
}

@test "a command that needs one checkpoint names the steps" {
	refused ckptfs sum run
	says 'step-[12]000'
}

# A model's file and an optimizer's, each filled with a number of its own.
forge_pair() {
	forge "
state = training({'a.weight': T([1], [$3])}, ['a.weight'])
state['optim']['state']['a.weight']['exp_avg'] = T([1], [$3])
torch_save('$1', state['model'])
torch_save('$2', state['optim'])"
}

@test "numbered files of a model and an optimizer pair up, and an odd pair is noted" {
	for step in 1 2; do forge_pair run/model_$step.pt run/optimizer_$step.pt $step; done
	for step in 1 2; do
		equal "$(ckptfs cat run model_$step.pt/optim/a.weight/exp_avg.bin | floats)" $step
	done
	forge_pair odd/best_model.pt odd/last_optimizer.pt 1
	exits 0 ckptfs cat odd problems.txt
	says 'different saves'
}

@test "names that only look like an optimizer's, or like shards" {
	forge_pair opt/opt-125m.pt opt/opt.pt 7
	equal "$(ckptfs cat opt model/a.weight.bin | floats)" 7
	forge_pair diffusers/unet/diffusion_pytorch_model.bin diffusers/optimizer.bin 8
	equal "$(ckptfs cat diffusers optim/a.weight/exp_avg.bin | floats)" 8
	forge 'for n in (1, 2): torch_save(f"epochs/epoch-{n}-of-2.pt", {"w": T([1], [n])})'
	equal "$(ckptfs cat epochs epoch-2-of-2.pt/model/w.bin | floats)" 2
}
