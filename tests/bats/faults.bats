#!/usr/bin/env bats
# Faults around a running ckptfs.

load helpers

# Two tensors: v lies in rank 0's file, and w in both.
forge_pair() {
	forge "
w = T([2, 65536], seed=$1, ways=2)
dcp('${2:-ckpt}', {'model': {'v': T([2]), 'w': w}}), raw('w$1.bin', w)"
}

read_first_half() {
	dd if=mnt/model/w.bin bs=256k count=1 status=none | cmp - <(head -c 256k w1.bin)
}

@test "a checkpoint rewritten under the mount gives an error, never mixed bytes" {
	forge_pair 1
	mount_at mnt ckpt --direct-io --no-readahead
	read_first_half
	forge_pair 2
	fails dd if=mnt/model/w.bin of=/dev/null bs=256k skip=1
	says "Input/output error|Stale file"
	problems_say '__1_0.distcp.*chang'
}

@test "a file rewritten after it was read gives an error too" {
	forge_pair 1
	mount_at mnt ckpt --direct-io
	cmp mnt/model/w.bin w1.bin
	forge_pair 2
	fails dd if=mnt/model/w.npy of=/dev/null
	problems_say 'distcp.*chang'
}

@test "a file replaced by a rename is not mistaken for the old one" {
	forge_pair 1
	forge_pair 2 newer
	mount_at mnt ckpt
	mv newer/__1_0.distcp ckpt
	fails dd if=mnt/model/w.bin of=/dev/null
	problems_say '__1_0.distcp.*(chang|replac)'
	equal "$(floats mnt/model/v.bin)" "0 1"
}

@test "a file truncated under the mount gives EIO, and the rest is still served" {
	forge_pair 1
	mount_at mnt ckpt --direct-io
	cmp mnt/model/w.bin w1.bin
	halve ckpt/__1_0.distcp
	fails dd if=mnt/model/w.npy of=/dev/null
	says "Input/output error"
	problems_say __1_0.distcp
	read_first_half
}

@test "a checkpoint deleted under the mount gives errors, and still unmounts" {
	forge_pair 1
	mount_at mnt ckpt
	rm -r ckpt
	fails dd if=mnt/model/w.bin of=/dev/null
	says "Input/output error"
	problems_say 'distcp.*(missing|No such file|deleted|lost)'
	ckptfs unmount mnt
}

@test "EIO from a source file reaches the reader, and names the file" {
	forge_pair 1
	slowfs ckpt mirror 0 __1_0.distcp
	mount_at mnt mirror
	fails dd if=mnt/model/w.bin of=/dev/null
	says "Input/output error"
	problems_say '__1_0.distcp.*Input/output error'
	equal "$(floats mnt/model/v.bin)" "0 1"
	refused ckptfs export mirror export/state.pt out.pt
	says __1_0.distcp "Input/output error"
	exits 1 ckptfs check mirror
	says __1_0.distcp
}

@test "a passing EIO is not remembered in the index" {
	file=model-00002-of-00003.safetensors
	slowfs "$LLAMA/ckpt" mirror 0 $file
	exits 0 ckptfs cat mirror problems.txt
	says "$file.*Input/output error"
	fusermount3 -u mirror
	slowfs "$LLAMA/ckpt" mirror
	mount_at mnt mirror
	matches mnt "$LLAMA/expected.tsv"
}

@test "a full disk under the index costs only the index" {
	ckptfs ls "$FSDP/ckpt" >wanted
	on_small_disk 8 ls --state small "$FSDP/ckpt" 2>warning | cmp - wanted
	exits 0 cat warning
	says index 'full|No space|too large|I/O'
}

@test "several processes index at once" {
	forge 'dcp("ckpt", {"model": {f"p{n}": T([16], ways=16) for n in range(100)}})'
	pids=()
	for number in {1..6}; do
		ckptfs sum ckpt >"sums$number" 2>&1 &
		pids+=($!)
	done
	for number in {1..6}; do
		wait "${pids[number - 1]}"
		equal "$(cut -c-32 "sums$number" | uniq -c | wc -l) $(wc -l <"sums$number")" "1 100"
	done
	index=$(ckptfs info --json ckpt | jq -r .index)
	equal "$(sqlite3 "$index" 'PRAGMA integrity_check; SELECT count(*) FROM shards' | xargs)" "ok 1600"
}

@test "several processes prime at once" {
	pids=()
	for name in aux_head.bias aux_head.weight tok_embeddings.weight aux_head; do
		ckptfs prime "$UNPRIMED/ckpt" "optim/$name*" &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do
		wait "$pid"
	done
	equal "$(ckptfs ls "$UNPRIMED/ckpt" | grep -c primed)" 9
}

@test "with a read-only home, reading works and priming names --state" {
	mkdir -m 555 home
	with_home home unprivileged mount "$UNPRIMED/ckpt" mnt
	matches mnt "$UNPRIMED/expected.tsv"
	fails touch mnt/optim/aux_head.bias
	refused with_home home unprivileged prime "$UNPRIMED/ckpt"
	says home "Permission denied" --state
}

@test "with an absent home, reading works and priming names --state" {
	touch file
	with_home file/home mount_case "$UNPRIMED"
	matches mnt "$UNPRIMED/expected.tsv"
	refused with_home file/home ckptfs prime "$UNPRIMED/ckpt"
	says --state
}

@test "SIGTERM during a write keeps what was committed and drops the rest" {
	state=optim/aux_head.bias/exp_avg.bin
	mount_in_foreground "$UNPRIMED/ckpt"
	printf '\x00\x00\x80\x3f%.0s' {1..5} >mnt/$state
	exec 5>mnt/$state
	head -c 8 /dev/zero >&5 || true
	kill -TERM "$DAEMON"
	wait "$DAEMON"
	exec 5>&-
	equal "$(ckptfs cat "$UNPRIMED/ckpt" $state | floats)" "1 1 1 1 1"
}
