#!/usr/bin/env bats
# Where primed and written values are kept, and who sees them.

load helpers

STATE=optim/aux_head.bias/exp_avg

setup() {
	common_setup
	copy_case "$UNPRIMED"
	printf '\x00\x00\x80\x3f%.0s' {1..5} >ones.bin
}

write_and_unmount() {
	mount_at mnt ckpt "$@"
	cp ones.bin "mnt/$STATE.bin"
	ckptfs unmount mnt
}

@test "a write outlasts the mount and the index, and never touches the checkpoint" {
	snapshot ckpt >before
	write_and_unmount --allow-overwrite
	ckptfs prime ckpt
	rm -r "$XDG_CACHE_HOME"
	mount_at mnt ckpt
	cmp "mnt/$STATE.bin" ones.bin
	ckptfs revert ckpt
	snapshot ckpt | diff - before
}

@test "a command's change shows in a live mount by the time it exits" {
	mount_at mnt ckpt
	[[ ! -e mnt/$STATE.bin ]]
	ckptfs prime ckpt
	equal "$(floats "mnt/$STATE.bin")" "0 0 0 0 0"
	silent find mnt/optim -empty
	json_has mnt/info.json '.counts.missing == 0'
	ckptfs revert ckpt
	[[ ! -e mnt/$STATE.bin ]]
	json_has mnt/info.json '.counts.missing == 9'
}

@test "two mounts see each other's writes" {
	mount_at mnt ckpt
	mount_at second ckpt
	touch second/optim/aux_head.bias
	equal "$(distinct "mnt/$STATE.bin") $(distinct "second/$STATE.bin")" "0 0"
	cp ones.bin "mnt/$STATE.bin"
	cmp "second/$STATE.bin" ones.bin
}

@test "replaced and reverted values give their disk space back" {
	forge 'dcp("big", training({"w": T([512, 512], seed=1)})); raw("value.bin", T([512, 512], seed=2))'
	mount_at mnt big
	for _ in {1..8}; do
		cp value.bin mnt/optim/w/exp_avg.bin
	done
	ckptfs unmount mnt
	(($(du -sk "$XDG_DATA_HOME" | cut -f1) < 3000))
	ckptfs revert big
	(($(du -sk "$XDG_DATA_HOME" | cut -f1) < 500))
}

@test "after a new save at the same path the overlay is not applied, and the error names the remedy" {
	write_and_unmount
	rm -r ckpt
	copy_case "$FIXTURES/dcp-app-state"
	refused ckptfs ls ckpt
	says overlay 'revert|--no-overlay'
	equal "$(ckptfs ls --no-overlay ckpt | columns origin | sort -u)" saved
	ckptfs revert ckpt
	equal "$(ckptfs ls ckpt | columns origin | sort -u)" saved
}

@test "a new save that differs only in its values is noticed too" {
	forge 'dcp("same", training({"w": T([4], ways=2)}))'
	ckptfs prime same
	forge 'dcp("same", training({"w": T([4], start=9, ways=2)}))'
	refused ckptfs ls same
	says overlay
}

@test "an overlay made under other naming options is not applied, and is kept" {
	case=$FIXTURES/xla-missing-state
	ckptfs prime --names "$case/param-names.txt" "$case/ckpt"
	tac "$case/param-names.txt" >reversed.txt
	refused ckptfs ls --names reversed.txt "$case/ckpt"
	says overlay 'nam(es|ing)'
	equal "$(ckptfs ls --names "$case/param-names.txt" "$case/ckpt" 'optim/*' | columns origin | sort -u)" primed
}

@test "a corrupt overlay, or one from a later version, is refused and kept" {
	write_and_unmount
	database=$(grep -rl '^SQLite format' "$XDG_DATA_HOME")
	sqlite3 "$database" 'PRAGMA user_version = 9999'
	refused ckptfs ls ckpt
	says overlay 'version|newer'
	seq 999 >"$database"
	refused ckptfs ls ckpt
	says overlay
	seq 999 | cmp - "$database"
	ckptfs ls --no-overlay ckpt
}

@test "a checkpoint on a read-only mount can be primed" {
	slowfs ckpt mirror
	fails touch mirror/new
	mount_at mnt mirror
	cp ones.bin "mnt/$STATE.bin"
	ckptfs prime mirror
	equal "$(columns origin <mnt/index.tsv | sort | uniq -c | xargs)" "8 primed 33 saved 1 written"
}

@test "an index and overlay made once serve read-only, where device and inode numbers differ" {
	write_and_unmount --state state
	chmod -R a-w state
	snapshot state >before
	mv ckpt stored
	slowfs stored ckpt
	unprivileged mount --state state ckpt mnt
	cmp "mnt/$STATE.bin" ones.bin
	has_values mnt "$UNPRIMED/expected.tsv"
	json_has mnt/info.json '.index | contains("/state/")'
	unprivileged sum --state state ckpt | (cd mnt && xxh128sum --quiet -c)
	fails touch mnt/optim/aux_head.weight
	refused unprivileged prime --state state ckpt
	says 'state/' 'read-?only|Permission denied'
	snapshot state | diff - before
}

@test "a full disk fails the writer, and the earlier value stays" {
	forge 'dcp("big", training({"w": T([1024, 1024], seed=1)})); raw("value.bin", T([1024, 1024], seed=2))'
	ckptfs prime big
	with_file_limit 1024 mount_at mnt big
	fails cp value.bin mnt/optim/w/exp_avg.bin
	problems_say optim/w/exp_avg 'No space|too large'
	cmp mnt/optim/w/exp_avg.bin <(head -c 4194304 /dev/zero)
	head -c 4 ones.bin >mnt/optim/w/step.bin
	equal "$(floats mnt/optim/w/step.bin)" 1
}

@test "a full disk fails prime, which then has changed nothing" {
	ckptfs prime ckpt '*aux_head.bias*'
	refused with_file_limit 1 ckptfs prime ckpt
	says 'overlay|data/ckptfs' 'full|No space|too large|I/O'
	equal "$(ckptfs ls --missing ckpt | columns path | wc -l)" 6
}

@test "a lost data file gives an error, never zeros" {
	forge 'dcp("big", training({"w": T([512, 512], seed=1)})); raw("value.bin", T([512, 512], seed=2))'
	mount_at mnt big
	cp value.bin mnt/optim/w/exp_avg.bin
	ckptfs unmount mnt
	find "$XDG_DATA_HOME" -type f -size +1000k -delete
	refused ckptfs cat big optim/w/exp_avg.bin
	says 'data/ckptfs|overlay'
}
