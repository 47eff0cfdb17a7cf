#!/usr/bin/env bats
# Tests that can run long. Their defaults are short; ./run soak sets large values.

load helpers

KILLS=${CKPTFS_SOAK_KILLS:-10}
LOAD_SECONDS=${CKPTFS_SOAK_SECONDS:-3}
FILES=${CKPTFS_SOAK_FILES:-20000}

setup() {
	common_setup
	# AddressSanitizer holds on to freed memory, which would look like growth.
	ASAN_OPTIONS+=:quarantine_size_mb=4
}

memory_kib() {
	awk '$1 == "RssAnon:" { print $2 }' "/proc/$DAEMON/status"
}

descriptors() {
	find "/proc/$DAEMON/fd" -mindepth 1 | wc -l
}

# at_most LIMIT MEASURE. Files are released and forgotten a little after their last use, so this waits.
at_most() {
	within() {
		(($("$2") <= $1))
	}
	PATIENCE=20 wait_until within "$@" || fail "$2 is $("$2"), over $1"
}

@test "after each kill -9 during writes, every acknowledged write is there and none is torn" {
	forge 'dcp("ckpt", training({f"p{n}": T([256, 256], seed=n, ways=3) for n in range(4)}))'
	snapshot ckpt >before
	python3 "$TOOLS/kill_while_writing.py" "$CKPTFS" ckpt "$PWD/mnt" "$KILLS" 3>&-
	snapshot ckpt | diff - before
	# What the killed daemons were staging does not pile up: the values are 1 MiB in all.
	(($(du -sk "$XDG_DATA_HOME" | cut -f1) < 8192))
}

@test "64 readers verify every byte beside 4 writers, with memory and descriptors flat" {
	python3 "$TOOLS/crowd.py" make ckpt
	mount_in_foreground ckpt
	python3 "$TOOLS/crowd.py" run mnt $(((LOAD_SECONDS + 9) / 10)) 3>&-
	memory=$(memory_kib) open=$(descriptors)
	python3 "$TOOLS/crowd.py" run mnt "$LOAD_SECONDS" 3>&-
	at_most $((memory * 3 / 2 + 32768)) memory_kib
	at_most $((open + 16)) descriptors
	silent cat mnt/problems.txt
	ckptfs unmount mnt
	wait "$DAEMON"
}

@test "a walk over many view files leaves memory bounded once the kernel forgets them" {
	forge 'dcp("ckpt", {"model": {f"p{n}": T([4]) for n in range(100)}})'
	mount_in_foreground ckpt
	for round in {1..10}; do
		ranks=$((FILES / 1000 + round))
		equal "$(find mnt/views/dim0=$ranks/rank* -name '*.npy' -size +0 | wc -l)" $((ranks * 100))
		# The kernel forgets all below a removed folder. Unlike dropping the caches, this needs no root.
		rmdir mnt/views/dim0=$ranks
		((round != 2)) || memory=$(memory_kib)
	done
	at_most $((memory * 3 / 2 + 8192)) memory_kib
	ckptfs unmount mnt
	wait "$DAEMON"
}

@test "exports that have been read and closed do not pile up in memory" {
	forge 'sparse_safetensors("a.safetensors", {f"layers.{n}.w": [64] for n in range(2000)})'
	mount_in_foreground a.safetensors
	for view in {1..200}; do
		head -c 1 "mnt/views/skip=none$view/export/state.pt" >/dev/null
		((view != 40)) || memory=$(memory_kib) open=$(descriptors)
	done
	at_most $((memory * 3 / 2 + 8192)) memory_kib
	at_most "$open" descriptors
}

@test "a written value streams to disk" {
	forge 'sparse_safetensors("big.safetensors", {"w": [32 << 20]})'
	mount_in_foreground big.safetensors --allow-overwrite
	peak() {
		awk '$1 == "VmHWM:" { print $2 }' "/proc/$DAEMON/status"
	}
	before=$(peak)
	dd if=/dev/zero of=mnt/model/w.bin bs=1M count=128
	equal "$(xattr origin mnt/model/w.bin)" written
	at_most $((before + 98304)) peak
}
