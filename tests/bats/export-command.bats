#!/usr/bin/env bats
# ckptfs export: whole or not at all, and never over existing data.

load helpers

# 4 MiB on 64 rank files.
forge_wide() {
	forge 'w = T([1024, 1024], seed=1, ways=64); dcp("ckpt", {"model": {"w": w}}); raw("w.bin", w)'
}

@test "a file or folder comes out as the mount shows it" {
	mount_case "$ZERO2"
	for path in model/head.bias.pt optim views/flat=3/rank1 export/{state.pt,dcp,hf,universal}; do
		ckptfs export "$ZERO2/ckpt" "$path" out
		diff -r out "mnt/$path"
		rm -r out
	done
	equal "$(listing .)" "cache mnt"
}

@test "the result does not depend on the number of threads" {
	forge_wide
	for threads in 1 7; do
		ckptfs export --threads $threads ckpt model/w.bin $threads.bin
		cmp $threads.bin w.bin
	done
}

@test "existing data is never replaced" {
	mkdir folder
	echo precious | tee file >folder/file
	ln -s elsewhere link
	for pair in export/state.pt:file export/dcp:folder export/dcp:file export/state.pt:link; do
		refused ckptfs export "$FSDP/ckpt" "${pair%:*}" "${pair#*:}"
		says "${pair#*:}" 'exist'
	done
	equal "$(cat file folder/* | xargs)" "precious precious"
	[[ ! -e elsewhere ]]
}

@test "an OUT that cannot be written is named" {
	mkdir -m 555 closed
	refused unprivileged export "$FSDP/ckpt" export/state.pt closed/out
	says closed "Permission denied"
}

@test "a damaged shard leaves nothing behind" {
	mkdir out
	for path in export/state.pt export/dcp export/hf model; do
		refused ckptfs export "$MISHAPS/dcp-rank-halved/ckpt" "$path" out/result
		says __1_0.distcp
		silent listing out
	done
}

@test "a full disk leaves nothing behind" {
	forge_wide
	for path in export/state.pt export/hf; do
		refused on_small_disk 1024 export ckpt "$path" small/result
		says result 'No space|too large'
		silent cat left
	done
}

@test "in memory, several threads fill one file, and notice when it is full" {
	forge 'dcp("ckpt", {"model": {f"w{n}": T([2050, 1024], start=n, ways=3) for n in range(4)}})'
	local memory
	memory=$(mktemp -d /dev/shm/ckptfs-bats.XXXXXX)
	ckptfs export --threads 12 ckpt export/state.pt "$memory/out" && mv "$memory/out" .
	rm -r "$memory"
	ckptfs cat ckpt export/state.pt | cmp - out
	refused on_small_disk 14000 export --threads 12 ckpt export/state.pt small/result
	says result 'No space|too large'
	silent cat left
}

started() {
	[[ -n $(find out -type f) ]]
}

# Reads are slow, so the export is still at work when the signal comes.
interrupt() {
	forge_wide
	slowfs ckpt mirror 50
	mkdir out
	"$CKPTFS" export --threads 1 mirror export/hf out/result 3>&- &
	local exporter=$!
	wait_until started
	kill "-$1" $exporter
	if wait $exporter; then
		fail "the export claims to have succeeded"
	fi
}

@test "SIGTERM leaves nothing behind" {
	interrupt TERM
	silent listing out
}

@test "kill -9 leaves nothing that looks finished, and the export can be run again" {
	interrupt KILL
	[[ ! -e out/result ]]
	ckptfs export ckpt export/hf out/result
	ckptfs cat out/result model/w.bin | cmp - w.bin
}

@test "--link is refused where nothing can be linked, in the user's own words" {
	exits 2 ckptfs convert "$UNPRIMED/ckpt" out --to dcp --link --world-size 2
	says 'own files.*--world-size'
	never_says export/resume
	[[ ! -e out ]]
}

@test "--link shares the original files and writes only the changes" {
	copy_case "$UNPRIMED"
	ckptfs prime ckpt
	ckptfs export --link ckpt export/dcp out
	for file in ckpt/*.distcp; do
		[[ $file -ef out/${file##*/} ]]
	done
	equal "$(find out -mindepth 1 | wc -l)" 6
	mount_at mnt out
	has_values mnt "$UNPRIMED/expected.tsv"
	equal "$(row optim/aux_head.bias/exp_avg origin <mnt/index.tsv)" saved
	equal "$(floats mnt/optim/aux_head.bias/exp_avg.bin)" "0 0 0 0 0"
	# Linking may change a file's ctime, which must not orphan the overlay.
	equal "$(ckptfs ls ckpt optim/aux_head.bias/step | columns origin)" primed
}

@test "with --part, the result appears only when every part is done" {
	path=views/dim0=4/export/dcp
	for part in 2 0; do
		ckptfs export --part $part/3 "$FSDP/ckpt" $path out
		[[ ! -e out/.metadata ]]
	done
	ckptfs export --part 1/3 "$FSDP/ckpt" $path out
	ckptfs export "$FSDP/ckpt" $path whole
	diff -r out whole
}

@test "parts can run at once, and --part auto reads torchrun's or Slurm's variables" {
	ckptfs export "$ZERO2/ckpt" export/universal whole
	for names in RANK:WORLD_SIZE SLURM_PROCID:SLURM_NTASKS; do
		pids=()
		for part in 0 1 2 3; do
			env "${names%:*}=$part" "${names#*:}=4" "$CKPTFS" export --part auto "$ZERO2/ckpt" export/universal out 3>&- &
			pids+=($!)
		done
		for pid in "${pids[@]}"; do
			wait "$pid"
		done
		diff -r out whole
		rm -r out
	done
}

@test "a failed part can be run again" {
	forge_wide
	path=views/dim0=4/export/dcp
	ckptfs export --part 0/2 ckpt $path out
	refused with_file_limit 512 ckptfs export --part 1/2 ckpt $path out
	[[ ! -e out/.metadata ]]
	ckptfs export --part 1/2 ckpt $path out
	ckptfs cat out model/w.bin | cmp - w.bin
}

@test "parts of different exports are not mixed" {
	forge 'for n in (0, 1): dcp(f"ckpt{n}", {"model": {"w": T([4], start=10 * n, ways=2)}})'
	ckptfs export --part 0/2 ckpt0 views/dim0=2/export/dcp out
	exits 0 ckptfs export --part 1/2 ckpt1 views/dim0=2/export/dcp out
	says 'will not complete this one'
	[[ ! -e out/.metadata ]]
}

@test "a bad --part is refused" {
	for part in 3/3 1/0 -1/2 half auto; do
		refused ckptfs export --part "$part" "$FSDP/ckpt" export/dcp out
		says part
	done
	[[ ! -e out ]]
}
