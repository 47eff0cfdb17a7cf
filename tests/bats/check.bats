#!/usr/bin/env bats
# ckptfs check.

load helpers

is_sound() {
	local ckpt=$1/ckpt
	[[ -e $1/expected.tsv ]] || ckpt=$1/ckpt/4
	names_of "$1"
	exits 0 ckptfs check "${NAMES[@]}" "$ckpt"
	never_says '^error'
}

# finds STATUS CKPT: leaves the findings in ./table.
finds() {
	local status=0
	ckptfs check "$2" >table || status=$?
	output=$(<table)
	equal "$status" "$1"
}

@test "no fixture raises a false alarm" {
	for_each is_sound "$FIXTURES"/*
}

@test "a NaN is named with its tensor, element, rank and file" {
	forge 'dcp("ckpt", {"model": {"w": T([3, 2], [0, 1, 2, 3, 4, nan], ways=3), "v": T([2])}})'
	finds 1 ckpt
	equal "$(head -n 1 table | xargs)" "severity path element rank file problem"
	equal "$(columns severity path element rank file <table)" "error model/w [2,1] 2 __2_0.distcp"
	says NaN
	exits 1 ckptfs check --json ckpt
	jq -e 'length == 1 and .[0].rank == 2' <<<"$output"
}

@test "an Inf in a state and a negative exp_avg_sq are errors" {
	forge '
state = training({"w": T([2])}, stepped=["w"])
state["optim"]["state"]["w"].update(exp_avg=T([2], [-inf, -1]), exp_avg_sq=T([2], [1, -1], ways=2))
dcp("ckpt", state)'
	finds 1 ckpt
	equal "$(columns severity path element rank <table | xargs)" "error optim/w/exp_avg [0] 0 error optim/w/exp_avg_sq [1] 1"
	says inf negative
}

@test "-Inf under model/ and anything under extra/ are only notes" {
	forge 'torch_save("a.pt", {"model": {"mask": T([2], [0, -inf])}, "best": {"loss": T([2], [nan, inf])}})'
	finds 0 a.pt
	equal "$(columns severity path <table | sort -u | xargs)" "note extra/best/loss note model/mask"
}

@test "gaps and overlaps are errors, and a gap never reads as zeros" {
	forge '
dcp("holed", {"model": {"w": T([6], chunks=[(0, [0], [2]), (1, [4], [2])])}})
dcp("doubled", {"model": {"w": T([6], chunks=[(0, [0], [4]), (1, [2], [4])])}})
dcp("both", {"model": {"w": T([6], chunks=[(0, [0], [3]), (1, [2], [3])])}})'
	finds 1 holed
	says model/w 'gap|cover|no shard'
	refused ckptfs cat holed model/w.bin
	finds 1 doubled
	says model/w overlap
	# The sizes add up, although one element is lost.
	finds 1 both
	says model/w
}

@test "replicas that disagree are an error" {
	forge '
for rank in (0, 1):
    w = T([2], [1, 2 + rank], chunks=[(rank, [0], [2])])
    dcp("ckpt", {"model": {"w": w}}, metadata=f"__{rank}.metadata")'
	finds 1 ckpt
	says model/w '__[01]_0.distcp' 'replica|cop(y|ies)'
}

@test "a flipped bit in a torch.save file fails its CRC" {
	forge 'torch_save("a.pt", {"v": T([4]), "w": T([2], data=b"ABCDEFGH")})'
	finds 0 a.pt
	overwrite a.pt "$(grep -abo ABCDEFGH a.pt | cut -d: -f1)" @
	finds 1 a.pt
	says a.pt CRC model/w
	never_says model/v
}

@test "the zero CRCs of an export raise no alarm" {
	ckptfs export "$ZERO2/ckpt" export/state.pt state.pt
	ckptfs export "$ZERO2/ckpt" export/dcp dcp
	finds 0 state.pt
	finds 0 dcp
}

@test "lost and short files are errors" {
	finds 1 "$MISHAPS/dcp-rank-deleted/ckpt"
	says '__3_0.distcp.*(missing|No such file|lost)'
	finds 1 "$MISHAPS/dcp-rank-halved/ckpt"
	says '__1_0.distcp.*(short|truncated|cut)'
}

@test "check looks at what is saved, not at the overlay" {
	mount_case "$UNPRIMED"
	printf '\x00\x00\xc0\x7f' >mnt/optim/aux_head.bias/step.bin
	equal "$(ckptfs stats "$UNPRIMED/ckpt" optim/aux_head.bias/step | columns nan)" 1
	finds 0 "$UNPRIMED/ckpt"
}
