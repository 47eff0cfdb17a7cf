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
	equal "$(named_by safetensors-hf-trainer)" none
	equal "$(named_by safetensors-hf-trainer --names "$FIXTURES/safetensors-hf-trainer/param-names.txt")" user
}

@test "ids are not named where several matches fit, and problems.txt says what to do" {
	positional '{"a": T([2]), "b": T([2]), "c": T([2])}'
	mount_at mnt a.pt
	equal "$(listing mnt/optim)" "#0 #1"
	equal "$(floats 'mnt/optim/#1/exp_avg.bin')" "100 101"
	problems_say --names
}

@test "ids are not named by order where there are two groups" {
	positional '{"a": T([2]), "b": T([3])}' '[adamw_group([0]), adamw_group([1])]'
	equal "$(paths a.pt '*/step')" "optim/#0/step optim/#1/step"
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
