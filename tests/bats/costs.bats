#!/usr/bin/env bats
# What a mount spends on a request does not grow with what came before. It is measured in allocations, since times vary.

load helpers

# The offsets of two counters in the file of tests/tools/failalloc.c.
CALLS=16 BYTES=24

# mount_counting CKPT [OPTION...]
mount_counting() {
	[[ -z ${CKPTFS_SANITIZED:-} ]] || skip "the sanitizers have allocators of their own"
	truncate -s 32 control
	# shellcheck disable=SC2034 # The ckptfs function reads it.
	local WRAPPER=(env "FAILALLOC=$PWD/control" "LD_PRELOAD=$CKPTFS_BUILD/tests/libfailalloc.so")
	mount_at mnt "$@"
}

# allocated COUNTER STATEMENTS: what the daemon allocates while Python runs them.
allocated() {
	local before
	before=$(od -An -j"$1" -N8 -td8 control)
	forge "$2" || return
	echo $(($(od -An -j"$1" -N8 -td8 control) - before))
}

# about_as_much ACTUAL REFERENCE
about_as_much() {
	(($2 > 0 && $1 < 2 * $2)) || fail "it took $1, against $2"
}

@test "a write costs no more after many others" {
	forge 'sparse_safetensors("a.safetensors", {f"w{n}": [4] for n in range(200)})'
	mount_counting a.safetensors --allow-overwrite
	writes() {
		allocated $CALLS "for n in range($1, $2): Path(f'mnt/model/w{n}.bin').write_bytes(bytes(16))"
	}
	first=$(writes 0 10)
	writes 10 190 >/dev/null
	about_as_much "$(writes 190 200)" "$first"
}

@test "ranks that read at the same time cost no more than one after another" {
	forge 'sparse_safetensors("a.safetensors", {f"w{n}": [64] for n in range(3000)})'
	mount_counting a.safetensors
	reads() {
		allocated $BYTES "[Path(f'mnt/views/dim0=64/rank{rank}/model/w{n}.npy').read_bytes() $1]"
	}
	apart=$(reads 'for rank in range(64) for n in range(8)')
	about_as_much "$(reads 'for n in range(8, 16) for rank in range(64)')" "$apart"
}
