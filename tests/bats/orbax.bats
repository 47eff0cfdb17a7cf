#!/usr/bin/env bats
# Orbax and torchsnapshot: damage, confinement, limits and runs. tests/interop has the real writers' options.

load helpers

MANAGER=$FIXTURES/orbax-manager-scanned

forge_orbax() {
	forge "import os; from forge_orbax import *"$'\n'"$1"
}

# The checkpoint is damaged or refused. `says` then has what check said.
is_unsound() {
	run ckptfs check "$1"
	((status == 1 || status == 2))
}

# flip FILE OFFSET
flip() {
	python3 -c 'import sys; f = open(sys.argv[1], "r+b"); at = int(sys.argv[2]); f.seek(at); b = f.read(1)[0]
f.seek(at); f.write(bytes([b ^ 1]))' "$@"
}

harm_each_file() {
	local words
	read -ra words <<<"$1"
	python3 "$TOOLS/harm_each_file.py" "$FIXTURES/${words[0]}" "${words[@]:1}"
}

@test "a lost or short file never gives a wrong value, and is named" {
	for_each harm_each_file orbax-{two-process,nnx-v1,v05-subchunks,v04-aggregated} torchrec-torchsnapshot \
		'orbax-plain-lion params.block*/* _METADATA'
}

@test "a node's checksum is verified, and a lost node costs only its keys" {
	forge_orbax 'in_ocdbt("ckpt")'
	equal "$(ckptfs cat ckpt model/w.bin | floats)" "0 1 2 3"
	flip ckpt/d/1 20
	exits 1 ckptfs check ckpt
	says 'd/1.*CRC'
	refused ckptfs cat ckpt model/w.bin
	equal "$(ckptfs cat ckpt views/dim0=2/rank0/model/w.bin | floats)" "0 1"
	flip ckpt/manifest.ocdbt 20
	refused ckptfs ls ckpt
	says 'manifest.ocdbt.*CRC'
}

@test "the chunks of a lost node are not taken for fill" {
	forge_orbax 'tree("ckpt", ["params", "w"])
chunk = W + struct.pack("<2Q", 0, 16)
ocdbt("ckpt", [{"params.w/c/0": chunk}, {"params.w/zarr.json": zarr3([8], [4], [4])}])'
	equal "$(ckptfs cat ckpt model/w.bin | floats)" "0 1 2 3 0 0 0 0"
	rm ckpt/d/0
	refused ckptfs cat ckpt model/w.bin
}

@test "an absent chunk is fill only where the save may have left it out" {
	forge_orbax 'in_zarr3("old"); in_zarr3("new", store_array_data_equal_to_fill_value=True)'
	equal "$(ckptfs cat old model/w.bin | floats)" "0 1 2 3 0"
	exits 0 ckptfs check old
	says 'params.w.*read as zeros'
	refused ckptfs cat new model/w.bin
	says 'params.w/c/1.*missing'
	echo '{"commit_timestamp_nsecs": null}' >old/_CHECKPOINT_METADATA
	refused ckptfs cat old model/w.bin
}

@test "a pointer or an error page is named for what it is" {
	is_named() {
		copy_case "$FIXTURES/${1%:*}"
		# shellcheck disable=SC2086 # It may be a glob.
		printf 'version https://git-lfs.github.com/spec/v1\n' | tee ckpt/${1#*:} >/dev/null
		is_unsound ckpt
		says LFS
	}
	for_each is_named orbax-plain-lion:params.temperature/{0,.zarray} orbax-two-process:{manifest.ocdbt,_METADATA} \
		'orbax-two-process:ocdbt.process_1/d/*' 'torchrec-torchsnapshot:batched/*' orbax-v04-aggregated:checkpoint
}

@test "no path in the files leads outside the checkpoint" {
	forge_orbax 'write("data", W); write("w/.zarray", zarr2([4], [4])); write("w/0", W)
in_ocdbt("up", "../data"); in_ocdbt("absolute", os.path.abspath("data")); snapshot("snapshot", "../data")
tree("key", ["../w"])'
	for checkpoint in up absolute snapshot key; do
		is_unsound $checkpoint
		says 'outside the checkpoint'
		refused ckptfs cat $checkpoint model/w.bin
	done
}

@test "no name of a weight leads outside what convert writes" {
	forge 'torch_save("a.pt", {"w.weight": T([2]), "a/../../b": T([2])})'
	refused ckptfs convert a.pt out --to orbax
	says 'name that no folder can have'
}

@test "two leaves with one array's name are both refused" {
	forge_orbax 'in_zarr3("ckpt"); tree("ckpt", ["params", "w"], ["params.w"], ["opt_state", "0", "mu", "w"])'
	exits 1 ckptfs check ckpt
	says 'saved over each other'
	refused ckptfs cat ckpt model/w.bin
}

@test "limits: absent chunks, shards and nesting" {
	forge_orbax 'for name, length in ("absent", 1 << 19), ("shards", 1 << 40):
    tree(name, ["params", "w"]); ocdbt(name, [{"params.w/zarr.json": zarr3([length], [1], [1])}])
tree("deep", ["a"] * 200); write("msgpack/checkpoint", b"\x81\xa1a" * 200)'
	for checkpoint in absent:'absent chunks' shards:shards deep:levels msgpack:levels; do
		refused ckptfs ls "${checkpoint%:*}"
		says "limit of [0-9]+ ${checkpoint#*:}"
	done
}

@test "a run leaves out the saves that are in progress" {
	mkdir run
	for step in 1 2 3 4.orbax-checkpoint-tmp-7; do copy_case "$MANAGER" "run/$step"; done
	copy_case "$FIXTURES/orbax-v04-manager" run/5
	copy_case "$FIXTURES/torchrec-torchsnapshot" run/6
	copy_case "$FIXTURES/torchrec-torchsnapshot" run/7
	rm run/{2,3}/commit_success.txt run/7/.snapshot_metadata
	jq '.commit_timestamp_nsecs = null' "$MANAGER/ckpt/_CHECKPOINT_METADATA" >run/3/_CHECKPOINT_METADATA
	mount_at mnt run
	equal "$(cd mnt && echo [0-9]*)" "1 2 5 6"
	matches mnt/2 "$MANAGER/expected.tsv"
	json_has mnt/2/extra/iter.json 'length > 0'
	for step in 3 7; do
		is_unsound run/$step
		says 'not finished'
	done
}

@test "a step lacks one of its sub-folders" {
	copy_case "$MANAGER"
	rm -r ckpt/iter
	exits 1 ckptfs check ckpt
	says 'iter.*missing'
	ckptfs export ckpt export/model.safetensors out
}

@test "a sub-folder, or its metadata, can be named by itself" {
	for path in items items/_METADATA _CHECKPOINT_METADATA; do
		equal "$(ckptfs sum "$MANAGER/ckpt/$path" model optim)" "$(ckptfs sum "$MANAGER/ckpt" model optim)"
	done
}

@test "--to orbax has Adam's moments under optax's names, and comes back" {
	local source=$FIXTURES/torch-param-names
	ckptfs convert "$source/ckpt" out --to orbax
	mount_at mnt out
	has_values mnt <(sed -n 's,/exp_avg\t,/mu\t,p; s,/exp_avg_sq\t,/nu\t,p' "$source/expected.tsv")
	ckptfs convert out back --like "$source/ckpt" --inexact
	equal "$(ckptfs sum back model optim)" "$(ckptfs sum "$source/ckpt" model optim)"
}

@test "--like says that the metrics are the template's" {
	copy_case "$MANAGER"
	jq '.metrics = {loss: 9}' "$MANAGER/ckpt/_CHECKPOINT_METADATA" >ckpt/_CHECKPOINT_METADATA
	exits 0 ckptfs convert "$MANAGER/ckpt" out --like ckpt
	says "has the template's metrics"
}

@test "a second network's states are not given to the first" {
	forge_orbax 'keys = "model.w", "opt_state.0.mu.w"
with_names("two", *[f"{network}.{key}" for network in "ab" for key in keys])
with_names("repeated", "model.w", *[f"optimizer.{key}" for key in keys])'
	equal "$(ckptfs ls two optim | columns path saved_key | xargs)" "optim/w/mu a.opt_state.0.mu.w"
	equal "$(ckptfs ls repeated optim | columns path)" optim/w/mu
}

@test "the mu and nu of centred RMSprop do not pass for Adam's" {
	forge_orbax 'keys = "params.w", "opt_state.0.mu.w", "opt_state.0.nu.w", "step"
with_names("adam", *keys, "opt_state.0.count"); with_names("rmsprop", *keys, "opt_state.1.count")'
	refused ckptfs convert rmsprop out --like adam
	refused ckptfs convert adam out --like rmsprop
	ckptfs convert rmsprop same --like rmsprop
	equal "$(ckptfs sum same optim)" "$(ckptfs sum rmsprop optim)"
	ckptfs convert rmsprop kept --to dcp
	equal "$(ckptfs ls kept optim | columns path | xargs)" "optim/w/mu optim/w/nu"
	exits 0 ckptfs convert adam out --to dcp
	says "mu and nu for Adam's"
}

@test "the moments of MaxText's adam_pax are exact only for adam_pax" {
	forge_orbax 'for name, state in ("pax", "opt_state"), ("adamw", "opt_state.0"):
    trees = "params", f"{state}.mu", f"{state}.nu"
    with_names(name, *[f"{top}.params.token_embedder.embedding" for top in trees], f"{state}.count", "step")'
	for words in 'pax out --to dcp' 'pax out --like adamw' 'adamw out --like pax'; do
		# shellcheck disable=SC2086 # They are several words.
		refused ckptfs convert $words
		says adam_pax
	done
	ckptfs convert pax same --like pax
	ckptfs convert pax out --to dcp --inexact
}

@test "timeline takes mu and nu for Adam's moments" {
	forge_orbax 'import random
random.seed(0)
for step in range(1, 13):
    scales = {"params.w": 1, "opt_state.0.mu.w": 0.01, "opt_state.0.nu.w": 1e-9 if step == 9 else 1e-3}
    tree(f"run/{step}", *[name.split(".") for name in scales])
    for name, scale in scales.items():
        write(f"run/{step}/{name}/.zarray", zarr2([64, 64], [64, 64]))
        write(f"run/{step}/{name}/0.0", struct.pack("<4096f", *[scale * random.uniform(1, 1.01) for _ in range(4096)]))'
	run ckptfs timeline run
	says 'optim/w/mu.9.update'
}

# flax_step FOLDER KEY...: the array of the nth KEY holds the number n.
flax_step() {
	forge_orbax "names = '${*:2}'.split()
tree('$1/state', *[name.split('.') for name in names])
for number, name in enumerate(names, 1):
    write(f'$1/state/{name}/.zarray', zarr2([], []))
    write(f'$1/state/{name}/0', struct.pack('<f', number))"
}

@test "the call that resumes tells a manager's step from a single tree" {
	exits 0 ckptfs convert "$MANAGER/ckpt" step --like "$MANAGER/ckpt"
	says 'resume with: manager.restore'
	exits 0 ckptfs convert "$MANAGER/ckpt" tree --to orbax
	says 'resume with: checkpointer.restore.*STEP/default'
}

@test "what is not carried is named within its tree" {
	flax_step source params.w step best.loss
	flax_step like params.w step
	exits 0 ckptfs convert source out --like like
	says 'does not carry: state/best'
}

@test "edit knows Flax's layers, and does not leave their batch_stats behind" {
	flax_step ckpt params.layers_{0,1,2}.Dense_0.w params.Dense_{0,1}.w batch_stats.layers_0.mean
	refused ckptfs edit ckpt --drop-layer 0
	says 'batch_stats/layers_0/mean belongs to one layer'
	ckptfs edit ckpt --drop-layer 1 --copy-layer Dense_0:2
	equal "$(ckptfs stats --json ckpt model | jq -r 'map("\(.path[6:])=\(.max + 0)") | join(" ")')" \
		"Dense_0.w=4 Dense_1.w=5 Dense_2.w=4 layers_0.Dense_0.w=1 layers_1.Dense_0.w=3"
}

@test "--lr-scale scales an injected rate, unless a schedule gives it" {
	flax_step constant params.w opt_state.hyperparams.learning_rate
	ckptfs edit constant --lr-scale 3
	equal "$(ckptfs cat constant extra/state/opt_state/hyperparams/learning_rate.bin | floats)" 6
	flax_step scheduled params.w opt_state.hyperparams{.learning_rate,_states.learning_rate.count}
	refused ckptfs edit scheduled --lr-scale 3
	says 'set it in the new job'
}
