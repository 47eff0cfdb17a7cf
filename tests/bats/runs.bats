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
	refused ckptfs stats run
	says 'step-[12]000'
}
