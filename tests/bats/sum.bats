#!/usr/bin/env bats
# ckptfs sum.

load helpers

@test "xxh128sum -c verifies the lines inside the mount" {
	mount_case "$FIXTURES/dcp-dtypes-strides"
	ckptfs sum "$FIXTURES/dcp-dtypes-strides/ckpt" >sums
	equal "$(grep -Ec '^[0-9a-f]{32}  (model|optim)/.*\.bin$' sums)" 43
	(cd mnt && xxh128sum --quiet --strict -c ../sums)
}

@test "a digest does not depend on the sharding or the threads" {
	forge '
w = T([1500, 1001], seed=1, ways=7, axis=1)
dcp("ckpt", {"model": {"w": w, "v": T([1])}}), raw("model/w.bin", w)'
	for threads in 1 5; do
		equal "$(ckptfs sum --threads $threads --state "state$threads" ckpt '*w')" "$(xxh128sum model/w.bin)"
	done
}

@test "a second run answers from the index" {
	slowfs "$FSDP/ckpt" mirror
	ckptfs sum mirror >first
	fusermount3 -u mirror
	slowfs "$FSDP/ckpt" mirror 0 __1_0.distcp
	ckptfs sum mirror | cmp - first
}

@test "an overwritten tensor has its new digest, until it is reverted" {
	mount_case "$FSDP" --allow-overwrite
	before=$(ckptfs sum "$FSDP/ckpt" model/norm.bias)
	head -c 24 /dev/zero >mnt/model/norm.bias.bin
	equal "$(ckptfs sum "$FSDP/ckpt" model/norm.bias)" "$(head -c 24 /dev/zero | xxh128sum | cut -c-32)  model/norm.bias.bin"
	ckptfs revert "$FSDP/ckpt"
	equal "$(ckptfs sum "$FSDP/ckpt" model/norm.bias)" "$before"
}

@test "a damaged tensor gets no line, and the command fails" {
	refused ckptfs sum "$MISHAPS/dcp-rank-deleted/ckpt" model/output.weight
	says __3_0.distcp
	never_says '^[0-9a-f]{32}'
}
