#!/usr/bin/env bats
# Whichever allocation fails, the result is right or is an error that says so. Nothing crashes, hangs or is half stored.

load helpers

fail_allocations() {
	[[ ${CKPTFS_SANITIZED:-} != tsan ]] || skip "TSan does not allow another allocator before its own"
	CKPTFS=$CKPTFS CKPTFS_BUILD=$CKPTFS_BUILD python3 "$TOOLS/fail_allocations.py" "$@" 3>&-
}

@test "out of memory in a listing" {
	fail_allocations command ls "$ZERO2/ckpt"
}

@test "out of memory in check is never a clean result" {
	fail_allocations command check "$MISHAPS/dcp-bit-flip/ckpt" --threads 4
}

@test "out of memory in the digests of compressed data" {
	fail_allocations command sum "$MISHAPS/torch-deflated/ckpt" --threads 4
}

@test "out of memory in an export" {
	fail_allocations command export "$FSDP/ckpt" views/dim0=3/export/dcp out --threads 4
}

@test "out of memory in a mount fails one request, and the mount goes on" {
	fail_allocations mount "$UNPRIMED/ckpt" optim/aux_head.bias/exp_avg.bin
}

@test "out of memory in prime leaves the overlay whole" {
	fail_allocations prime "$UNPRIMED/ckpt"
}
