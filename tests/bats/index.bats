#!/usr/bin/env bats
# The SQLite index: its documented views, and when it is reused or rebuilt.

load helpers

index_of() {
	ckptfs info --json "$@" | jq -r .index
}

# A table of our own survives only as long as the index is reused.
mark() {
	sqlite3 "$1" 'CREATE TABLE mark (x)'
}

marks() {
	sqlite3 "$1" "SELECT count(*) FROM sqlite_master WHERE name = 'mark'"
}

@test "the view 'tensors' has a row for each tensor" {
	index=$(index_of "$FSDP/ckpt")
	diff <(sqlite3 -separator $'\t' "$index" 'SELECT path, dtype, shape FROM tensors' | sort) \
		<(cut -f1-3 "$FSDP/expected.tsv" | sort)
	equal "$(sqlite3 "$index" "SELECT bytes, shards, origin, named_by, saved_key, fqn, state, xxh128 IS NULL
		FROM tensors WHERE path = 'optim/output.weight/exp_avg' OR path = 'optim/tok_embeddings.weight/exp_avg'")" \
		"312|4|saved|saved|optim.state.tok_embeddings.weight.exp_avg|tok_embeddings.weight|exp_avg|1"
}

@test "the view 'shards' gives boxes, ranks and files" {
	equal "$(sqlite3 "$(index_of "$FSDP/ckpt")" "SELECT rank, file, offsets, sizes, flat_start, flat_count, replica
		FROM shards WHERE path = 'model/output.weight' ORDER BY rank" | xargs)" \
		"0|__0_0.distcp|[0,0]|[4,6]|||0 1|__1_0.distcp|[4,0]|[4,6]|||0 2|__2_0.distcp|[8,0]|[4,6]|||0 3|__3_0.distcp|[12,0]|[1,6]|||0"
}

@test "the view 'shards' gives ZeRO-3's flat ranges, without their padding" {
	equal "$(sqlite3 "$(index_of "$FIXTURES/deepspeed-zero3-subgroups/ckpt")" "SELECT rank, flat_start, flat_count
		FROM shards WHERE path = 'optim/embed.weight/exp_avg' ORDER BY rank" | xargs)" "0|0|161 1|161|161 2|322|159"
}

@test "the view 'shards' marks replicas" {
	equal "$(sqlite3 "$(index_of "$FIXTURES/dcp-rank-local-metadata/ckpt")" "SELECT count(*), sum(replica > 0)
		FROM shards WHERE path = 'model/freqs'")" "3|2"
}

@test "digests are kept in the index, which can be read beside a live mount" {
	mount_case "$FSDP"
	digest=$(xattr xxh128 mnt/model/gate.weight.npy)
	equal "$(sqlite3 "$(jq -r .index mnt/info.json)" 'SELECT path, xxh128 FROM tensors WHERE xxh128 IS NOT NULL')" \
		"model/gate.weight|$digest"
}

@test "the index is reused while the checkpoint is unchanged, however its path is spelled" {
	copy_case "$FSDP"
	ln -s ckpt link
	index=$(index_of ckpt)
	mark "$index"
	for path in ckpt ./ckpt/ "$PWD/ckpt" link; do
		equal "$(index_of "$path")" "$index"
	done
	mount_at mnt ckpt
	matches mnt "$FSDP/expected.tsv"
	equal "$(marks "$index")" 1
}

@test "a new save at the same path is indexed anew, and old digests are dropped" {
	forge 'dcp("ckpt", {"model": {"w": T([4], ways=2)}})'
	before=$(ckptfs sum ckpt)
	# The files keep their names and sizes.
	forge 'dcp("ckpt", {"model": {"w": T([4], start=7, ways=2)}})'
	equal "$(ckptfs cat ckpt model/w.bin | floats)" "7 8 9 10"
	[[ $(ckptfs sum ckpt) != "$before" ]]
	forge 'dcp("ckpt", {"model": {"v": T([2])}})'
	equal "$(ckptfs ls ckpt | columns path)" model/v
}

@test "a lost file is noticed, and so is its return" {
	copy_case "$FSDP"
	equal "$(ckptfs ls ckpt model/output.weight | columns origin)" saved
	mv ckpt/__3_0.distcp .
	equal "$(ckptfs ls ckpt model/output.weight | columns origin)" damaged
	mv __3_0.distcp ckpt
	equal "$(ckptfs ls ckpt model/output.weight | columns origin)" saved
}

@test "an index that is deleted, corrupt or of another version is rebuilt" {
	index=$(index_of "$FSDP/ckpt")
	ckptfs sum "$FSDP/ckpt" >sums
	for harm in delete empty halve garbage pages version; do
		case $harm in
		delete) rm "$index" ;;
		empty) : >"$index" ;;
		halve) halve "$index" ;;
		garbage) seq 9999 >"$index" ;;
		pages) head -c 20000 /dev/zero | tr '\0' x | dd of="$index" bs=4096 seek=2 conv=notrunc status=none ;;
		version) rm "$index" && sqlite3 "$index" 'CREATE TABLE tensors (path); CREATE TABLE mark (x)' ;;
		esac
		ckptfs sum "$FSDP/ckpt" | cmp - sums
		equal "$(sqlite3 "$index" 'PRAGMA integrity_check; SELECT count(*) FROM tensors' | xargs)" "ok 43"
		equal "$(marks "$index")" 0
	done
}

@test "an index is rebuilt if one byte of the model's records or of the SQL listing has changed" {
	index=$(index_of "$FSDP/ckpt")
	ckptfs ls "$FSDP/ckpt" >listed
	sqlite3 "$index" 'SELECT * FROM tensors' >rows
	for harm in "UPDATE listing SET shards = shards + 1 WHERE rowid = 40" "UPDATE sections SET count = 7 WHERE id = 0" \
		"UPDATE sections SET bytes = CAST(bytes || 'x' AS BLOB) WHERE id = 8"; do
		mark "$index"
		sqlite3 "$index" "$harm"
		ckptfs ls "$FSDP/ckpt" | cmp - listed
		sqlite3 "$index" 'SELECT * FROM tensors' | cmp - rows
		equal "$(marks "$index")" 0
	done
}

@test "--state holds a subfolder for each checkpoint, and nothing goes elsewhere" {
	ckptfs prime --state state "$UNPRIMED/ckpt"
	ckptfs ls --state state "$FSDP/ckpt"
	equal "$(find state -mindepth 1 -maxdepth 1 -printf %y)" dd
	[[ ! -e $XDG_CACHE_HOME && ! -e $XDG_DATA_HOME ]]
}

@test "without XDG variables, the state is under the home folder" {
	mkdir home
	with_home home ckptfs prime "$UNPRIMED/ckpt"
	with_home home ckptfs info --json "$UNPRIMED/ckpt" >info.json
	json_has info.json '(.index | contains("/home/.cache/ckptfs/")) and (.overlay | contains("/home/.local/share/ckptfs/"))'
}

@test "indexing and listing a DCP read nothing of its rank files" {
	slowfs "$FSDP/ckpt" mirror 0 __1_0.distcp
	mount_at mnt mirror
	ls -lR mnt >/dev/null
	equal "$(columns origin <mnt/index.tsv | sort -u)" saved
}
