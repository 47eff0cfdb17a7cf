#!/usr/bin/env bats
# Every checkpoint in tests/mishaps, by its verdict.

load helpers

judge() {
	local word text
	IFS=$'\t' read -r word text <"$1/verdict"
	text=${text//./\\.}
	names_of "$1"
	case $word in
	same)
		mount_case "$1"
		matches mnt "$1/expected.tsv"
		silent cat mnt/problems.txt
		exits 0 ckptfs check "${NAMES[@]}" "$1/ckpt"
		;;
	partial)
		mount_case "$1"
		serves_no_wrong_byte "$1/expected.tsv"
		silent comm -23 <(sort "$1/survivors.txt") served
		problems_say "$text"
		exits 1 ckptfs check "${NAMES[@]}" "$1/ckpt"
		says "$text"
		;;
	refuse)
		refused mount_at mnt "$1/ckpt"
		says "$text"
		;;
	check)
		exits 1 ckptfs check "${NAMES[@]}" "$1/ckpt"
		says "$text"
		;;
	esac
}

judge_all() {
	mapfile -t verdicts < <(grep -l "^$1" "$MISHAPS"/*/verdict)
	for_each judge "${verdicts[@]%/*}"
}

@test "every mishap has a known verdict" {
	for case in "$MISHAPS"/*; do
		grep -Eq '^(same|partial|refuse|check)\s' "$case/verdict"
	done
}

@test "same: an ordinary variation reads like the clean checkpoint" {
	judge_all same
}

@test "partial: what is intact is served, and the file is named" {
	judge_all partial
}

@test "refuse: exit 2, with the cause" {
	judge_all refuse
}

@test "check: silent damage is found, and the file is named" {
	judge_all check
}
