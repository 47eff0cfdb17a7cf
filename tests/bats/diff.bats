#!/usr/bin/env bats
# ckptfs diff.

load helpers

# differs STATUS ARGUMENT...: leaves the rows in ./table.
differs() {
	local status=0
	ckptfs diff "${@:2}" >table || status=$?
	equal "$status" "$1"
}

@test "the same values in another format and world size do not differ" {
	ckptfs export "$ZERO2/ckpt" views/dim1=3/export/dcp dcp
	differs 0 "$ZERO2/ckpt" dcp 'model/*' 'optim/*'
	differs 0 "$ZERO2/ckpt" "$ZERO2/ckpt"
}

@test "added, removed, reshaped and changed tensors are told apart" {
	forge '
dcp("a", {"model": {"same": T([4], ways=2), "old": T([1]), "turned": T([2, 3]), "moved": T([2], [3, 4], ways=2)}})
torch_save("b.pt", {"same": T([4]), "new": T([1]), "turned": T([3, 2]), "moved": T([2], [3, 1.5])})'
	differs 1 a b.pt
	equal "$(head -n 1 table | xargs)" "path status max_abs rel_l2 detail"
	equal "$(columns path status <table | grep -v unchanged | xargs)" \
		"model/moved changed model/new added model/old removed model/turned reshaped"
	equal "$(row model/moved max_abs rel_l2 <table)" "2.5 0.5"
	differs 0 a b.pt model/same
	differs 1 --json a b.pt model/moved
	json_has table 'length == 1 and .[0].max_abs == 2.5'
}

@test "--atol and --rtol turn small changes into close ones" {
	forge 'safetensors("a.safetensors", {"w": T([2], [100, 200])}); safetensors("b.safetensors", {"w": T([2], [101, 200])})'
	differs 1 --atol 0.5 {a,b}.safetensors
	differs 0 --atol 1.5 {a,b}.safetensors
	equal "$(row model/w status max_abs <table)" "close 1"
	differs 1 --rtol 0.001 {a,b}.safetensors
	differs 0 --rtol 0.02 {a,b}.safetensors
	refused ckptfs diff --rtol tiny {a,b}.safetensors
	says rtol
}

@test "a new NaN is a change at any tolerance, and an old one is not" {
	forge 'safetensors("a.safetensors", {"w": T([2], [1, 2])}); safetensors("b.safetensors", {"w": T([2], [1, nan])})'
	differs 1 --atol 1e30 {a,b}.safetensors
	differs 0 {b,b}.safetensors
}

@test "integers that float64 cannot tell apart still differ" {
	forge 'for name, n in (("a", 0), ("b", 1)): safetensors(f"{name}.safetensors", {"w": T([1], [2**60 + n], "int64")})'
	differs 1 {a,b}.safetensors
}

@test "changed group options and steps are rows" {
	forge '
for name, lr, step in (("a", 0.5, 3), ("b", 0.25, 8)):
    state = training({"w": T([2])}, stepped=["w"], lr=lr)
    state["optim"]["state"]["w"]["step"] = T([], [step])
    dcp(name, state)'
	differs 1 a b
	equal "$(row optim/w/step status max_abs <table)" "changed 5"
	exits 0 row param_groups/0/lr status detail <table
	says '^changed .*0\.5.*0\.25'
}

@test "a side that cannot be read is a failure, not a difference" {
	refused ckptfs diff "$FSDP/ckpt" absent
	says absent
	refused ckptfs diff "$MISHAPS"/dcp-rank-deleted/ckpt{,}
	says __3_0.distcp
}

@test "a long value is shown around its difference" {
	forge 'for n in (2, 3): torch_save(f"{n}.pt", {"model": {"w": T([1])}, "note": "é" * 60 + str(n) + "é" * 60})'
	exits 1 ckptfs diff 2.pt 3.pt
	says '\.\.\.(é)+2(é)+\.\.\. -> \.\.\.(é)+3(é)+\.\.\.'
}

@test "--sort puts NaN first and rows without figures last, and --top leaves the status alone" {
	forge '
safetensors("a.safetensors", {"gone": T([1]), "large": T([1], [100]), "lost": T([1]), "same": T([1]), "small": T([1], [1])})
safetensors("b.safetensors", {"large": T([1], [110]), "lost": T([1], [nan]), "same": T([1]), "small": T([1], [2])})'
	sorted() {
		exits 1 ckptfs diff a.safetensors b.safetensors "$@" && columns path <<<"$output" | sed s,model/,, | xargs
	}
	equal "$(sorted --sort rel_l2)" "lost small large same gone"
	equal "$(sorted --sort max_abs --top 2)" "lost large"
	equal "$(sorted model/same model/small --top 1)" same
	refused ckptfs diff a.safetensors b.safetensors --sort rms
	says 'max_abs, rel_l2 and detail'
}
