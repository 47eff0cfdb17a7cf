#!/usr/bin/env bats
# steps/: the other saves in a folder that is itself one checkpoint.

load helpers

setup() {
	common_setup
	forge '
for folder, value in (("out/checkpoint-2", 2), ("out/checkpoint-10", 10), ("out", 11)):
    safetensors(f"{folder}/model.safetensors", {"w": T([1], [value])})
write("out/runs/events", b"log")'
}

@test "a finished Trainer run is its one checkpoint, with the earlier ones under steps/" {
	mount_at mnt out
	equal "$(floats mnt/model/w.bin)" 11
	equal "$(listing mnt/steps)" "checkpoint-10 checkpoint-2"
	equal "$(floats mnt/steps/checkpoint-2/model/w.bin)" 2
	[[ ! -e mnt/steps/model.safetensors && ! -e mnt/steps/checkpoint-2/steps && ! -e mnt/views/dim0=2/steps ]]
	cp -r out/checkpoint-2 out/checkpoint-12
	wait_until test -e mnt/steps/checkpoint-12/model/w.bin
	cp -r mnt copy
	equal "$(find copy -name '*.npy')" copy/model/w.npy
	equal "$(ckptfs cat out steps/checkpoint-10/model/w.bin | floats)" 10
	refused ckptfs export out steps out/checkpoint-2/copy
	says 'inside the checkpoint'
}

@test "a checkpoint that stands alone has no steps/" {
	mount_at mnt out/checkpoint-2
	[[ -e mnt/model && ! -L mnt/steps && ! -e mnt/.steps ]]
}

@test "DeepSpeed's tags are all under steps/, and looking at many does not close the latest" {
	copy_case "$ZERO2" saves
	tag=$(<saves/latest)
	for step in {101..134}; do cp -al "saves/$tag" "saves/global_step$step"; done
	mount_at mnt saves
	matches "mnt/steps/$tag" "$ZERO2/expected.tsv"
	equal "$(cat mnt/steps/*/info.json | jq -s length)" 35
	matches mnt "$ZERO2/expected.tsv"
}

@test "steps/ is private, and absent from a mount inside the folder" {
	chmod -R a+rX out
	mount_at mnt out
	equal "$(stat -c %a mnt/steps/ mnt/steps/checkpoint-2/model/w.npy | xargs)" "700 400"
	exits 0 mount_at out/inside out
	says 'no steps/'
	[[ -e out/inside/model/w.npy && ! -L out/inside/steps ]]
}
