#!/usr/bin/env bats
# The layout of a mount, index.tsv, info.json and extended attributes.

load helpers

@test "the root has the documented entries, and no problems" {
	mount_case "$FIXTURES/dcp-app-state"
	equal "$(listing mnt)" "export extra index.tsv info.json model optim param_groups.json problems.txt views"
	equal "$(readlink mnt/views mnt/export | xargs)" ".views .export"
	equal "$(listing mnt/optim/gate.weight)" "exp_avg.npy exp_avg_sq.npy step.npy"
	silent cat mnt/problems.txt
}

@test "find, cp -r, rsync and tar meet each tensor once" {
	mount_case "$FSDP"
	equal "$(find mnt -name '*.npy' | wc -l)" 43
	cp -r mnt copied
	rsync -a mnt/ synced
	mkdir untarred
	tar -C mnt --sparse -c . | tar -C untarred -x
	for copy in copied synced untarred; do
		equal "$(find "$copy" -type f | wc -l)" 47
		diff -r --no-dereference mnt "$copy"
	done
}

@test "a tensor's blocks cover its size, so that no tool takes it for a hole" {
	mount_case "$FSDP"
	equal "$(stat -c '%s %b %B' mnt/model/output.weight.bin)" "312 1 512"
}

@test "a name that is not in the tree is ENOENT" {
	mount_case "$FSDP"
	for path in model/nothing.npy model/gate.weight model/gate.weight.txt optim/nothing optim/gate.weight/sum.npy; do
		fails stat "mnt/$path"
		says "No such file"
	done
}

@test "index.tsv has the documented columns" {
	mount_case "$FSDP"
	equal "$(head -n 1 mnt/index.tsv | cut -f1-8 | xargs)" "path dtype shape bytes shards origin named_by saved_key"
	equal "$(row optim/layers.1.w1.weight/exp_avg dtype shape bytes shards origin named_by saved_key <mnt/index.tsv)" \
		"bfloat16 [10,6] 120 4 saved saved optim.state.layers.1.w1.weight.exp_avg"
	equal "$(row model/tokens_seen dtype shape bytes shards <mnt/index.tsv)" "int64 [] 8 1"
}

@test "index.tsv is in natural order" {
	forge 'safetensors("a.safetensors", {f"layers.{n}.w": T([1]) for n in (10, 2, 100, 1)})'
	mount_at mnt a.safetensors
	equal "$(columns path <mnt/index.tsv | xargs)" "$(echo model/layers.{1,2,10,100}.w)"
}

@test "info.json describes the checkpoint" {
	mount_case "$FSDP"
	json_has mnt/info.json '.format | test("dcp"; "i")'
	json_has mnt/info.json '.optimizer | test("adamw"; "i")'
	json_has mnt/info.json 'has("world_size") and (.world_size == 4 or .world_size == null)'
	json_has mnt/info.json '.counts | .model == 13 and .optim == 30 and .extra == 0 and .missing == 0 and .damaged == 0'
	json_has mnt/info.json '.counts | .files >= 4 and .shards > 43'
	equal "$(jq .bytes mnt/info.json)" "$(cut -f1 "$FSDP/expected.tsv" | sed 's,.*,mnt/&.bin,' | xargs cat | wc -c)"
	json_has mnt/info.json '(.index | startswith(env.XDG_CACHE_HOME + "/ckptfs/"))'
	json_has mnt/info.json '(.overlay | startswith(env.XDG_DATA_HOME + "/ckptfs/"))'
}

@test "param_groups.json names parameters by FQN" {
	mount_case "$FIXTURES/torch-param-names"
	json_has mnt/param_groups.json 'length == 2 and all(.[]; (.lr | type) == "number" and (.betas | length) == 2)'
	equal "$(jq -r '.[].params[]' mnt/param_groups.json | sort | xargs)" "$(listing mnt/optim)"
}

@test "all else that was saved is under extra/" {
	forge 'torch_save("a.pt", {"model": {"w": T([2])}, "epoch": 7, "note": "é\n", "rng": {"cpu": T([3], start=5)}})'
	mount_at mnt a.pt
	equal "$(floats mnt/extra/rng/cpu.bin)" "5 6 7"
	json_has mnt/extra/epoch.json '. == 7'
	json_has mnt/extra/note.json '. == "é\n"'
}

@test "a state saved as a Python number is a 0-dim tensor" {
	forge 'dcp("ckpt", {"model": {"w": T([2])}, "optim": {"state": {"w": {"step": 9, "eta": 0.25, "ax": T([2])}}}})'
	mount_at mnt ckpt
	equal "$(row optim/w/step dtype shape <mnt/index.tsv) $(numbers d8 mnt/optim/w/step.bin)" "int64 [] 9"
	equal "$(row optim/w/eta dtype shape <mnt/index.tsv) $(numbers f8 mnt/optim/w/eta.bin)" "float64 [] 0.25"
}

@test "extended attributes give dtype, shape and origin, under every form" {
	mount_case "$FSDP"
	for file in mnt/model/layers.1.w1.weight.{npy,bin,safetensors,pt}; do
		equal "$(xattr dtype "$file") $(xattr shape "$file") $(xattr origin "$file")" "bfloat16 [10,6] saved"
	done
	fails xattr nothing mnt/model/gate.weight.npy
	says "No such attribute"
}

@test "user.xxh128 is the digest of the .bin bytes, and is not listed" {
	mount_case "$FSDP"
	tensor=mnt/model/layers.1.w1.weight
	equal "$(xattr xxh128 $tensor.npy)" "$(xxh128sum <$tensor.bin | cut -c-32)"
	equal "$(getfattr $tensor.npy | grep ^user | sort | xargs)" "user.dtype user.origin user.shape"
}
