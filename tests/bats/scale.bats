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
