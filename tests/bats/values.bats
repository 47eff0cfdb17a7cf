#!/usr/bin/env bats
# Plain values keep their saved form. tests/interop has the real loaders judge the exports.

load helpers

# differ A B: two Python expressions, saved as a value and as a group's option, must differ in `diff`.
differ() {
	forge "
from collections import Counter
for name, value in (('a.pt', $1), ('b.pt', $2)):
    torch_save(name, training({'w': T([2])}, ['w'], odd=value) | {'scheduler': value})"
	exits 0 ckptfs diff a.pt a.pt
	exits 1 ckptfs diff a.pt b.pt
	equal "$(grep -v unchanged <<<"$output" | columns path status | xargs)" "extra/scheduler changed param_groups/0/odd changed"
}

@test "diff tells values apart that look the same as JSON" {
	differ '(1, 2)' '[1, 2]'
	says '\(1, 2\) -> \[1, 2\]'
	differ '{1: 0}' '{"1": 0}'
	differ '2**53' '2**53 + 1'
	differ '"Infinity"' 'inf'
	differ 'Counter({3: 1})' 'Counter({"3": 1})'
	differ 'True' '1'
}

@test "odd options come back equal from every export that holds groups" {
	forge '
from collections import Counter
odd = dict(pair=[1, 2], counts=Counter({3: 1}), big=2**63 - 1, word="Infinity", limit=inf, kind=named("torch", "bfloat16"))
torch_save("a.pt", training({"w": T([2])}, ["w"], **odd))'
	local path
	for path in state.pt optim.safetensors; do
		ckptfs export a.pt "export/$path" "$path"
		ckptfs export "$path" export/state.pt "again-$path.pt"
		exits 0 ckptfs diff a.pt "again-$path.pt" 'param_groups/*'
	done
}

@test "editing one option in param_groups.json leaves the form of the others alone" {
	forge '
from collections import Counter
torch_save("a.pt", training({"w": T([2])}, ["w"], pair=[1, 2], counts=Counter({3: 1}), word="Infinity"))'
	mount_at mnt a.pt
	jq '.[0].lr = 0.25' mnt/param_groups.json >groups.json
	cp groups.json mnt/param_groups.json
	cp mnt/export/state.pt b.pt
	exits 1 ckptfs diff --no-overlay a.pt b.pt 'param_groups/*'
	equal "$(columns path <<<"$output")" param_groups/0/lr
}

@test "an export names the scheduler, the random state and the data position that it lacks" {
	forge 'torch_save("a.pt", training({"w": T([2])}, ["w"]) | {"about": "x", "lr_scheduler": {"last_epoch": 3},
    "rng_state": T([4], dtype="int32"), "dataloader": {"index": 7}, "args": {"lr_scheduler_type": "cosine"}})'
	exits 0 ckptfs export a.pt export/state.pt out.pt
	says 'the scheduler .extra/lr_scheduler' 'generators .extra/rng_state' 'position in the data .extra/dataloader'
}
