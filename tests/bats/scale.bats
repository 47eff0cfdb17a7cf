#!/usr/bin/env bats
# Checkpoints of many files, tensors and pieces. Work that is quadratic would run into the timeout.

load helpers

@test "10,000 rank files mount, read and check under ulimit -n 1024" {
	forge 'w = T([10000, 3], ways=10000); dcp("ckpt", {"model": {"w": w}}); raw("w.bin", w)'
	ulimit -n 1024
	mount_at mnt ckpt
	equal "$(row model/w shards <mnt/index.tsv)" 10000
	cmp mnt/model/w.bin w.bin
	equal "$(floats mnt/views/saved/rank9999/model/w.bin)" "29997 29998 29999"
	ckptfs check ckpt
}

@test "50,000 tensors are indexed, listed and exported" {
	forge 'one = T([1], [7]); safetensors("a.safetensors", {f"layers.{n}.w": one for n in range(50_000)})'
	mount_at mnt a.safetensors
	equal "$(find mnt/model -name '*.npy' | wc -l)" 50000
	equal "$(tail -n 1 mnt/index.tsv | cut -f1)" model/layers.49999.w
	equal "$(tail -c 200000 mnt/export/model.safetensors | distinct -)" 7
}

@test "20,000 ids of one shape are named by order" {
	forge '
count = 20_000
model = {f"p{n}": T([1]) for n in range(count)}
state = {n: {"momentum_buffer": T([1], [n])} for n in range(count)}
group = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "nesterov": False, "params": list(range(count))}
torch_save("a.pt", {"model": model, "optimizer": {"state": state, "param_groups": [group]}})'
	equal "$(ckptfs cat a.pt optim/p12345/momentum_buffer.bin | floats)" 12345
}

@test "small items are read together with their neighbours, and each keeps its own value" {
	# Their sizes vary, so that items end on both sides of a block's edge, and some are too large to be shared.
	forge '
model = {f"w{n}": T([2, n * 37 % 2000 + 1], range(n, n + 2 * (n * 37 % 2000 + 1)), ways=2) for n in range(300)}
model |= {f"tiny{n}": T([2], [7, 8], ways=2) for n in range(2000)}
dcp("ckpt", {"model": model}); safetensors("expected.safetensors", model)'
	ckptfs export ckpt export/model.safetensors out.safetensors
	ckptfs diff out.safetensors expected.safetensors >differences
	export ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 # The leak checker does not work under strace.
	strace -f -qq -y -e trace=pread64 -o trace "$CKPTFS" stats ckpt 'model/tiny*' >table
	(($(grep -c distcp trace) < 2000)) || fail "4,000 items took $(grep -c distcp trace) reads"
	truncate -s -3000 ckpt/__1_0.distcp
	equal "$(ckptfs cat ckpt model/tiny1990.bin | floats)" "7 8"
	run ckptfs stats ckpt 'model/tiny*'
	[[ $status != 0 && $output == *"__1_0.distcp: is cut short"* ]] || fail "$output"
}
