#!/usr/bin/env bats
# From saved keys to FQNs and file names, and the options that steer it.

load helpers

paths() {
	ckptfs ls "$@" | columns path | sort | paste -sd' '
}

# Adam's state under the ids 0 and 1. The second parameter's moments start at 100.
positional() {
	forge "
model = $1
first, second = list(model.values())[:2]
optimizer = {'state': {0: adam(first), 1: adam(second, 100)}, 'param_groups': ${2:-[adamw_group([0, 1])]}}
torch_save('a.pt', {'model': model, 'optimizer': optimizer})"
}

@test "a container is a nesting level, never a string prefix" {
	forge '
torch_save("nested.pt", {"app": {"model": {"w": T([1])}}})
torch_save("prefixed.pt", {"model.w": T([1]), "model.v": T([1])})'
	equal "$(paths nested.pt)" model/w
	equal "$(paths prefixed.pt)" "model/model.v model/model.w"
}

@test "module. goes only when it leads every key" {
	forge '
torch_save("all.pt", {"module.a": T([1]), "module.b.module.c": T([1])})
torch_save("some.pt", {"module.a": T([1]), "b": T([1])})'
	equal "$(paths all.pt)" "model/a model/b.module.c"
	equal "$(paths some.pt)" "model/b model/module.a"
}

@test "wrappers go wherever they stand, and saved_key keeps them" {
	key=_orig_mod.a._checkpoint_wrapped_module.b._fsdp_wrapped_module.w
	forge "torch_save('a.pt', {'$key': T([1])})"
	equal "$(ckptfs ls a.pt | columns path saved_key)" "model/a.b.w $key"
}

@test "two keys that would get one name are both left long" {
	forge 'torch_save("a.pt", {"_orig_mod.w": T([1], [1]), "_fsdp_wrapped_module.w": T([1], [2]), "_orig_mod.v": T([1])})'
	equal "$(paths a.pt)" "model/_fsdp_wrapped_module.w model/_orig_mod.w model/v"
	equal "$(ckptfs cat a.pt model/_fsdp_wrapped_module.w.bin | floats)" 2
}

@test "special characters are percent-encoded in file names" {
	forge '
keys = ["a/b", "50%", "x@1", "t~", "tab\there", "new\nline", ".hidden", "#1", "in.#side", "..", "é 层"]
torch_save("a.pt", {key: T([1], [n]) for n, key in enumerate(keys)})'
	mount_at mnt a.pt
	number=0
	for name in a%2Fb 50%25 x%401 t%7E tab%09here new%0Aline %2Ehidden %231 'in.#side' %2E. 'é 层'; do
		equal "$(floats "mnt/model/$name.bin")" $((number++))
	done
	equal "$(find mnt/model -type f | wc -l)" "$number"
	equal "$(row model/new%0Aline saved_key <mnt/index.tsv)" new%0Aline
	equal "$(row model/50%25 saved_key <mnt/index.tsv)" 50%25
	equal "$(row model/a%2Fb saved_key <mnt/index.tsv)" a/b
}

@test "a long name is cut and ends in a hash, and an export restores it" {
	forge 'torch_save("a.pt", {"k" * 300 + "1": T([1], [1]), "k" * 300 + "2": T([1], [2]), "j" * 200: T([1], [3])})'
	mount_at mnt a.pt --form bin
	equal "$(cat mnt/model/k*~*.bin | distinct -)" "1 2"
	equal "$(floats "mnt/model/$(printf 'j%.0s' {1..200}).bin")" 3
	silent find mnt/model -regextype posix-extended -regex '.*/[^/]{205,}'
	grep -aEq '"k{300}2"' mnt/export/model.safetensors
}

@test "--model-key and --optim-key pick among several, and the rest is under extra/" {
	forge '
def optimizer(start):
    return {"state": {"w": adam(T([1]), start)}, "param_groups": [adamw_group(["w"])]}
torch_save("a.pt", {"model": {"w": T([1], [1])}, "ema": {"w": T([1], [2])}, "one": optimizer(3), "two": optimizer(4)})'
	equal "$(ckptfs cat a.pt model/w.bin | floats) $(ckptfs cat a.pt extra/ema/w.bin | floats)" "1 2"
	mount_at mnt a.pt --model-key ema --optim-key two
	equal "$(cat mnt/{model/w,extra/model/w,optim/w/exp_avg}.bin | floats)" "2 1 4"
	equal "$(find mnt/extra/one -name '*.npy' | wc -l)" 3
	refused ckptfs ls a.pt --model-key absent
	says absent
	refused ckptfs ls a.pt --optim-key absent
	says absent
}

@test "optimizers over different parameters merge" {
	forge '
def optimizer(name):
    return {"state": {name: adam(T([1]))}, "param_groups": [adamw_group([name])]}
torch_save("a.pt", {"state_dict": {"g": T([1]), "d": T([1])}, "optimizer_states": [optimizer("g"), optimizer("d")]})'
	equal "$(paths a.pt '*/exp_avg')" "optim/d/exp_avg optim/g/exp_avg"
	equal "$(ckptfs cat a.pt param_groups.json | jq -c 'map(.params)')" '[["g"],["d"]]'
}

@test "named_by says where each state's name came from" {
	named_by() {
		ckptfs ls "$FIXTURES/$1/ckpt" 'optim/*' "${@:2}" | columns named_by | sort -u
	}
	equal "$(named_by torch-param-names)" saved
	equal "$(named_by torch-positional-state)" order
	equal "$(named_by torch-positional-state --no-infer)" none
	equal "$(named_by safetensors-hf-trainer)" architecture
	equal "$(named_by safetensors-hf-trainer --names "$FIXTURES/safetensors-hf-trainer/param-names.txt")" user
}

@test "ids are not named where several matches fit, and problems.txt says what to do" {
	positional '{"a": T([2]), "b": T([2]), "c": T([2])}'
	mount_at mnt a.pt
	equal "$(listing mnt/optim)" "#0 #1"
	equal "$(floats 'mnt/optim/#1/exp_avg.bin')" "100 101"
	problems_say --names
}

@test "ids in several groups and optimizers are named just where one deal fits, by a count of all deals" {
	forge '
import itertools, random
random.seed(1)
for case in range(60):
    sizes = random.choices([2, 3, 4], k=random.randint(3, 6))
    hands = random.choices([0, 1, 2, None], [4, 3, 1, 1], k=len(sizes))
    def groups_of(deal):
        return [[at for at, hand in enumerate(deal) if hand == group] for group in range(3)]
    def sizes_of(deal):
        return [[sizes[at] for at in group] for group in groups_of(deal)]
    fits = sum(sizes_of(deal) == sizes_of(hands) for deal in itertools.product([0, 1, 2, None], repeat=len(sizes)))
    model = {f"w{at}": T([size]) for at, size in enumerate(sizes)}
    def optimizer(groups):
        members = sum(groups, [])
        state = {id: {"exp_avg": T([sizes[at]], start=10 * at)} for id, at in enumerate(members)}
        return {"state": state, "param_groups": [adamw_group(map(members.index, group)) for group in groups]}
    groups = groups_of(hands)
    optimizers = [optimizer(groups)] if case % 2 else [optimizer(groups[:1]), optimizer(groups[1:])]
    torch_save(f"{case}.pt", {"model": model, "optimizers": optimizers})
    names = [f"w{at}" if fits == 1 else f"#{id}" for id, at in enumerate(sum(groups, []))]
    write(f"{case}.txt", ("".join(f"{name} " for name in names) + ".").encode())'
	for case in {0..59}; do
		equal "$case: $(ckptfs cat "$case.pt" param_groups.json | jq -j '.[].params[] + " "')." "$case: $(<"$case.txt")"
	done
	(($(grep -l '#' ./*.txt | wc -l) > 9 && $(grep -l w ./*.txt | wc -l) > 9))
}

@test "a search for names that has no end is given up" {
	forge '
model = {f"w{at}": T([2]) for at in range(60)} | {"odd": T([3])}
def state(id):
    return {"exp_avg": T([3 if id in (30, 61) else 2])}
groups = [adamw_group(range(31)), adamw_group(range(31, 62))]
torch_save("a.pt", {"model": model, "optimizer": {"state": {id: state(id) for id in range(62)}, "param_groups": groups}})'
	equal "$(ckptfs ls a.pt optim | columns named_by | sort -u)" none
}

@test "a name that an earlier release showed still opens, but is not listed" {
	mount_case "$FIXTURES/torch-tied-decay-groups"
	cmp 'mnt/optim/#0/exp_avg.bin' mnt/optim/embed.weight/exp_avg.bin
	silent find mnt/optim -name '#*'
	local ckpt=$FIXTURES/deepspeed-lightning-wrapper/ckpt
	for path in model/%smodel.head.weight.bin optim/%smodel.head.weight/exp_avg.bin; do
		equal "$(ckptfs cat "$ckpt" "${path/\%s/_forward_module.}" | floats)" "$(ckptfs cat "$ckpt" "${path/\%s/}" | floats)"
	done
}

@test "an optimizer for each parameter is named by its key, even without the model" {
	forge '
def optimizer(size):
    return {"state": {0: adam(T([size]), size)}, "param_groups": [adamw_group([0])]}
torch_save("alone.pt", {"optimizer": {"b.weight": optimizer(2), "a.weight": optimizer(3)}})
torch_save("equal.pt", {"model": {"a": T([2]), "b": T([2])}, "optimizer": {"b": optimizer(2)}})
torch_save("misfit.pt", {"model": {"a": T([3]), "b": T([3])}, "optimizer": {"b": optimizer(2)}})'
	equal "$(ckptfs cat alone.pt optim/a.weight/exp_avg.bin | floats)" "3 4 5"
	equal "$(paths equal.pt '*/step')" optim/b/step
	equal "$(paths misfit.pt '*/step')" 'optim/#0/step'
}

@test "a pickled optimizer's states are named by their keys, whatever their order" {
	forge '
a, b, c = T([2]), T([2]), T([2])
whole = instance("torch.optim.adam", "Adam", state={a: adam(a, 10), c: adam(c, 30)}, param_groups=[adamw_group([c, b, a])])
model = {"a": a, "b": b, "c": c}
torch_save("a.pt", {"model": model, "optimizer": whole})
plain = {"state": {"a": adam(a, 50)}, "param_groups": [adamw_group("cba")]}
torch_save("both.pt", {"model": model, "scheduler": instance("lr", "Step", optimizer=whole), "optimizer": plain})'
	mount_at mnt a.pt
	equal "$(cat mnt/optim/{a,c}/exp_avg.bin | floats)" "10 11 30 31"
	json_has mnt/param_groups.json '.[0].params == ["c", "b", "a"]'
	equal "$(ckptfs cat both.pt optim/a/exp_avg.bin | floats)" "50 51"
	silent ckptfs cat both.pt problems.txt
}

@test "Lightning's average of the weights is not exported with the optimizer" {
	local ckpt=$FIXTURES/torch-lightning-averaging/ckpt
	for kind in state.pt dcp universal; do
		refused ckptfs export "$ckpt" "export/$kind" out
		says average '--model-key current_model_state'
	done
	exits 0 ckptfs export "$ckpt" export/model.safetensors average.safetensors
	exits 0 ckptfs export "$ckpt" export/state.pt trained.pt --model-key current_model_state
	cmp <(ckptfs cat trained.pt model/model.head.weight.bin) <(ckptfs cat "$ckpt" extra/current_model_state/model.head.weight.bin)
	equal "$(paths trained.pt '*head*/step')" optim/model.head.weight/step
}

@test "optimizer.pt is never silently in another order than the model" {
	forge '
for name, size in ("equal", 2), ("unequal", 3):
    saved = training({"a": T([2]), "b": T([size])}, "ab")
    saved["optim"]["param_groups"][0]["params"].reverse()
    dcp(name, saved)'
	refused ckptfs export equal export/optimizer.pt out.pt
	says 'b before a' --inexact
	exits 0 ckptfs export unequal export/optimizer.pt out.pt
	says 'b before a'
}

@test "--names gives the ids in order, and a changed file is read again" {
	positional '{"a": T([2]), "b": T([2]), "c": T([2])}'
	printf 'c\na\n' >names.txt
	equal "$(ckptfs cat --names names.txt a.pt optim/a/exp_avg.bin | floats)" "100 101"
	printf 'a\nc\n' >names.txt
	equal "$(ckptfs cat --names names.txt a.pt optim/a/exp_avg.bin | floats)" "0 1"
}

@test "--names is checked against the shapes, the count and itself" {
	positional '{"a": T([2]), "b": T([3])}'
	printf 'b\na\n' >names.txt
	refused ckptfs ls --names names.txt a.pt
	says names.txt shape
	for names in 'a\n' 'a\na\n' 'a\nb\nc\n'; do
		printf %b "$names" >names.txt
		refused ckptfs ls --names names.txt a.pt
		says names.txt
	done
	refused ckptfs ls --names absent.txt a.pt
	says absent.txt "No such file"
}

@test "the model's order names nothing while another saved tensor fits too" {
	forge '
net = {"a.weight": T([2, 3]), "b.weight": T([4])}
optimizer = {"state": dict(enumerate(map(adam, net.values()))), "param_groups": [adamw_group([0, 1])]}
for other in ("discriminator", "model_ema"):
    torch_save(f"{other}.pt", {"model": net, other: dict(net), "optimizer": optimizer})
torch_save("head.pt", {"model": net, "head": {"weight": T([4])}, "optimizer": optimizer})
torch_save("unlike.pt", {"model": net, "head": {"weight": T([5])}, "optimizer": optimizer})'
	for pair in discriminator:none head:none model_ema:order unlike:order; do
		equal "$(ckptfs ls "${pair%:*}.pt" optim | columns named_by | sort -u)" "${pair#*:}"
	done
}

@test "the model is the one beside the optimizer, and not its average" {
	forge '
dcp("paired", {"a": {"model": {"w": T([1], [1])}}, "train": training({"w": T([1], [2])}, ["w"])})
dcp("alone", {"ema": {"model": {"w": T([1], [1])}}, "live": {"model": {"w": T([1], [2])}}})'
	for ckpt in paired alone; do
		equal "$(ckptfs cat $ckpt model/w.bin | floats)" 2
	done
}

@test "a whole pickled optimizer, whose keys are tensors, is no damage" {
	forge '
a, b = T([2]), T([3])
whole = instance("torch.optim.sgd", "SGD", state={a: {"momentum_buffer": T([2])}, b: {"momentum_buffer": T([3])}})
torch_save("a.pt", {"model": {"a": a, "b": b}, "optimizer": whole})'
	exits 0 ckptfs check a.pt
	equal "$(ckptfs ls a.pt '*momentum_buffer' | columns shape | xargs)" "[2] [3]"
}
