#!/usr/bin/env bats
# The index is only a cache: trouble with it never stops a command, and it does not outlive its checkpoint.

load helpers

index_of() {
	ckptfs info --json "$@" | jq -r .index
}

# without_locks ERRNO ARGUMENT...: a wait for a lock would last a minute, and so count as a hang.
without_locks() {
	# shellcheck disable=SC2034 # ckptfs() reads it.
	local WRAPPER=(env "NOLOCKS=$1" "LD_PRELOAD=$CKPTFS_BUILD/tests/libnolocks.so")
	ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 PATIENCE=50 ckptfs "${@:2}"
}

@test "without working locks, reading works and priming says why it does not" {
	ckptfs sum "$UNPRIMED/ckpt" >wanted
	for errno in 37 38; do
		without_locks $errno sum "$UNPRIMED/ckpt" 2>warning | cmp - wanted
		exits 0 cat warning
		says 'kept in memory'
	done
	refused without_locks 37 prime "$UNPRIMED/ckpt"
	says 'no working locks' --state
	ckptfs sum "$UNPRIMED/ckpt" | cmp - wanted
}

@test "a paused SQL query holds up neither sum nor prime" {
	ckptfs sum --state other "$UNPRIMED/ckpt" >wanted
	index=$(index_of "$UNPRIMED/ckpt")
	mkfifo commands
	sqlite3 "$index" <commands >answer 3>&- &
	exec 5>commands
	printf '%s\n' 'BEGIN; SELECT count(*) FROM tensors;' '.system touch holding' >&5
	wait_until test -e holding
	PATIENCE=50 ckptfs sum "$UNPRIMED/ckpt" | cmp - wanted
	PATIENCE=50 ckptfs prime "$UNPRIMED/ckpt"
	exec 5>&-
	wait $!
	equal "$(sqlite3 "$index" 'SELECT count(xxh128) FROM tensors')" 0
	ckptfs sum --no-overlay "$UNPRIMED/ckpt" | cmp - wanted
	equal "$(sqlite3 "$index" 'SELECT count(xxh128) FROM tensors')" "$(wc -l <wanted)"
}

@test "a flipped bit anywhere in the schema costs only a rebuild" {
	forge 'dcp("ckpt", training({"w": T([4], ways=2)}, ["w"]))'
	index=$(index_of ckpt)
	cp "$index" sound
	ckptfs sum ckpt >wanted
	mapfile -t starts < <(grep -abo 'CREATE ' sound | cut -d: -f1)
	((${#starts[@]} > 10))
	for start in "${starts[@]}"; do
		for offset in -12 -3 2 14 25 33 47; do
			cp sound "$index"
			byte=$(od -An -j $((start + offset)) -N1 -tu1 sound)
			overwrite "$index" $((start + offset)) "\\x$(printf %x $((byte ^ 1)))"
			ckptfs sum ckpt | cmp - wanted
		done
	done
}

@test "the indexes of a deleted checkpoint go when another is built, and its overlay stays" {
	for place in '' --state=state; do
		for name in deleted primed kept new; do
			rm -rf $name
			copy_case "$UNPRIMED" $name
		done
		rm -rf cache
		deleted=$(index_of $place deleted) primed=$(index_of $place primed) kept=$(index_of $place kept)
		ckptfs ls $place --no-infer deleted
		ckptfs prime $place primed
		rm -r deleted
		mv primed away
		ckptfs ls $place new
		[[ ! -e ${deleted%/*} && ! -e $primed && -e $kept ]]
		mv away primed
		equal "$(ckptfs ls $place primed optim/aux_head.bias/step | columns origin)" primed
	done
}

@test "the index of a checkpoint that is forbidden or made of several files stays, and so does what is not an index" {
	mkdir locked
	copy_case "$FSDP" locked/ckpt
	mkdir run
	for epoch in 1 2; do
		forge "torch_save('run/epoch_${epoch}_model.pth', {'w': T([2])})"
	done
	forbidden=$(index_of --state state locked/ckpt) several=$(index_of --state state run/epoch_1)
	mkdir state/notes state/old-0123456789abcdef state/recent-0123456789abcdef
	touch state/{notes,old-0123456789abcdef,recent-0123456789abcdef}/index.{lock,sqlite}
	touch -d '40 days ago' state/{notes,old-*}/*
	chmod 000 locked
	unprivileged ls --state state "$LLAMA/ckpt"
	[[ -e $forbidden && -e $several && -e state/notes/index.sqlite ]]
	[[ -e state/recent-0123456789abcdef/index.sqlite && ! -e state/old-0123456789abcdef ]]
}
