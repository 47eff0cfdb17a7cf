#!/usr/bin/env bats
# A write edits the model in place of rebuilding it, and an older model stays readable for whoever holds it.

load helpers

@test "after any series of writes and removals, a mount shows what a fresh process does" {
	forge '
names = [f"layers.{n}.w" for n in range(300)]
model = {name: T([4, 2]) for name in names}
state = training(model, names[5:8])
state["optim"]["param_groups"][0]["params"] = names[:280]
torch_save("a.pt", state)'
	mount_at mnt a.pt --allow-overwrite
	RANDOM=7
	local round name
	for round in $(seq 60); do
		name=layers.$((RANDOM % 6 * 57 + RANDOM % 2 * 6)).w
		case $((RANDOM % 6)) in
		0) mkdir -p "mnt/optim/$name" && touch "mnt/optim/$name" ;;
		1) head -c 16 /dev/urandom >value && { cp value "mnt/views/dim0=2/rank1/optim/$name/exp_avg.bin" 2>/dev/null || true; } ;;
		2) head -c 32 /dev/urandom >"mnt/model/$name.bin" ;;
		3) rm -f "mnt/optim/$name/exp_avg.npy" "mnt/model/$name.npy" 2>/dev/null || true ;;
		4) rmdir "mnt/optim/$name" 2>/dev/null || true ;;
		5) if ((round % 2)); then rm mnt/param_groups.json; else jq '.[0].params |= reverse' mnt/param_groups.json >groups && cp groups mnt/param_groups.json; fi ;;
		esac
		cmp mnt/index.tsv <(ckptfs cat a.pt index.tsv)
		cmp mnt/param_groups.json <(ckptfs cat a.pt param_groups.json)
	done
	cmp mnt/export/state.pt <(ckptfs cat a.pt export/state.pt)
	equal "$(columns origin <mnt/index.tsv | sort -u | xargs)" "missing partial primed saved written"
}

@test "a command that is reading keeps its values through a revert, and the last reader frees the disk" {
	forge 'safetensors("a.safetensors", {"a": T([1 << 20]), "w": T([1 << 18])})'
	mount_at mnt a.safetensors --allow-overwrite
	head -c $((1 << 20)) /dev/urandom >value
	cp value mnt/model/w.bin
	ckptfs unmount mnt
	local overlay
	overlay=$(ckptfs info --json a.safetensors | jq -r .overlay)
	ckptfs cat --no-readahead a.safetensors export/model.safetensors | {
		dd bs=1 count=1 status=none >/dev/null
		ckptfs revert a.safetensors >reverted
		tail -c $((1 << 20)) >tail.bin
	}
	equal "$(cat reverted)" "dropped 1 change"
	cmp tail.bin value
	equal "$(ckptfs ls a.safetensors | row model/w origin)" saved
	silent find "$overlay" -name '*.bin'
}

@test "a write that overlaps a whole revert is kept whole or dropped whole" {
	forge 'sparse_safetensors("a.safetensors", {"w": [1 << 22]})'
	mount_at mnt a.safetensors --allow-overwrite
	head -c $((1 << 24)) /dev/urandom >value
	ckptfs cat a.safetensors model/w.bin >saved
	local writer
	for _ in 1 2 3 4 5 6; do
		cp value mnt/model/w.bin &
		writer=$!
		while kill -0 "$writer" 2>/dev/null; do ckptfs revert a.safetensors >/dev/null; done
		wait "$writer"
		ckptfs cat a.safetensors model/w.bin >now
		cmp -s now value || cmp now saved
	done
}

@test "revert counts only the changes that there were" {
	ckptfs prime "$UNPRIMED/ckpt" model/aux_head.bias
	equal "$(ckptfs revert "$UNPRIMED/ckpt" param_groups.json)" "dropped 0 changes"
	equal "$(ckptfs revert "$UNPRIMED/ckpt" '*')" "dropped 3 changes"
	equal "$(ckptfs revert "$UNPRIMED/ckpt" '*')" "dropped 0 changes"
	mount_case "$FIXTURES/deepspeed-zero3-subgroups" --allow-overwrite
	local weight
	weight=$(awk -F'\t' '$1 ~ /^optim.*fp32$/ { split($1, parts, "/"); print parts[2]; exit }' mnt/index.tsv)
	cp "mnt/model/$weight.bin" value
	cp value "mnt/model/$weight.bin"
	equal "$(ckptfs revert "$FIXTURES/deepspeed-zero3-subgroups/ckpt" '*')" "dropped 1 change"
}

@test "a corrupt list of pieces is read again even where an option is a tensor" {
	forge 'torch_save("a.pt", training({"w": T([2], [1, 2])}, ["w"], lr=T([], [0.5])))'
	sqlite3 "$(ckptfs info --json a.pt | jq -r .index)" "UPDATE pieces SET list = '[]'"
	equal "$(ckptfs cat a.pt model/w.bin | floats)" "1 2"
}

@test "an export is never written into a step of its run" {
	forge 'safetensors("run/step-1/model.safetensors", {"w": T([1])}); safetensors("run/step-2/model.safetensors", {"w": T([1])})'
	refused ckptfs export run . run/step-1/copy
	says 'inside the checkpoint'
	refused ckptfs export run step-2/export/hf run/step-1/hf/deeper
	ckptfs export run step-2/export/model.safetensors run/published.safetensors
}

@test "a DCP export past the limit of shards is refused before it is planned" {
	[ -z "${CKPTFS_SANITIZED:-}" ] || skip "the sanitizers need more address space than the limit gives"
	forge 'sparse_safetensors("a.safetensors", {f"w{n}": [1 << 20] for n in range(40)})'
	ulimit -v $((1 << 20))
	refused ckptfs cat a.safetensors views/dim0=1048576/export/dcp/.metadata
	says 'limit of 32 Mi shards'
}
