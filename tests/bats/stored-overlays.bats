#!/usr/bin/env bats
# What users stored with an earlier release must open, whole, in this one.

load helpers

opens_whole() {
	local place
	copy_case "$FIXTURES/$(cat "$1/fixture")"
	place=$(ckptfs info --json ckpt | jq -r .overlay)
	mkdir -p "$(dirname "$place")"
	cp -r "$1/overlay" "$place"
	mount_at mnt ckpt
	has_values mnt "$1/expected.tsv"
	! grep -q 0.125 "$1/ABOUT" || json_has mnt/param_groups.json '.[0].lr == 0.125'
	silent cat mnt/problems.txt
	# It takes new changes too, and keeps the old ones.
	ckptfs prime ckpt
	has_values mnt "$1/expected.tsv"
}

@test "every committed overlay opens with all its values" {
	for_each opens_whole "$ROOT"/tests/overlays/*
}

@test "the folder of a checkpoint's overlay keeps its name" {
	local path=/nonexistent/run/step-1000
	mkdir -p state/step-1000-7c403c080d630040/overlay
	ckptfs revert --state state "$path"
	[ ! -e state/step-1000-7c403c080d630040/overlay ]
}
