#!/usr/bin/env bats
# Views: other shardings, dtypes and selections of a checkpoint.

load helpers

# w is [5,4] and b is [5], counting from 0; both have Adam's state.
mount_small() {
	forge 'dcp("ckpt", training({"w": T([5, 4], ways=2), "b": T([5], ways=2)}, stepped=["w", "b"]))'
	mount_at mnt ckpt "$@"
}

# by_rank SPEC PATH: each rank's values, with bars between ranks.
by_rank() {
	local rank
	for rank in "mnt/views/$1"/rank*; do
		floats "$rank/$2.bin"
	done | paste -sd'|'
}

ranks_make_the_whole() {
	local spec
	mount_case "$FIXTURES/$1"
	for spec in saved dim0=3 dim1=4 flat=5 dim0=2,dim1=3 'dim0=3,tp=2,split=*.weight:0'; do
		echo "$spec"
		python3 "$TOOLS/join_ranks.py" "mnt/views/$spec" "$FIXTURES/$1/expected.tsv"
	done
}

@test "a view's ranks put together give the whole" {
	for_each ranks_make_the_whole dcp-fsdp2-tp dcp-dtypes-strides dcp-sharded-tensor deepspeed-zero3-subgroups
}

@test "a view has the root's tree less views, and its ranks" {
	mount_case "$FSDP"
	equal "$(listing mnt/views/dim0=2)" "$(listing mnt | sed 's/views/rank0 rank1/')"
	has_values mnt/views/dim0=2 "$FSDP/expected.tsv"
	equal "$(listing mnt/views/dim0=2/rank1)" "index.tsv model optim"
	[[ ! -e mnt/views/dim0=2/rank2 && ! -e mnt/views/dim0=2/rank01 && ! -e mnt/views/dtype=float16/rank0 ]]
}

@test "a view exists once it is named, and mkdir only lists it" {
	mount_case "$FSDP"
	[[ -d mnt/views/dim0=2 ]]
	equal "$(listing mnt/views)" saved
	mkdir -p mnt/views/dim0=3
	mkdir mnt/views/dim0=5
	exits 0 listing mnt/views
	says dim0=5 saved
}

@test "dimK cuts as torch.chunk does, and replicates what lacks the axis" {
	mount_small
	equal "$(by_rank dim0=4 model/b)" "0 1|2 3|4|"
	equal "$(row model/w shape offsets <mnt/views/dim0=4/rank2/index.tsv)" "[1,4] [4,0]"
	equal "$(row model/w shape <mnt/views/dim0=4/rank3/index.tsv)" "[0,4]"
	equal "$(by_rank dim1=2 optim/w/exp_avg)" "0 1 4 5 8 9 12 13 16 17|2 3 6 7 10 11 14 15 18 19"
	equal "$(by_rank dim1=2 model/b)" "0 1 2 3 4|0 1 2 3 4"
	equal "$(by_rank dim0=4 optim/w/step)" "3|3|3|3"
}

@test "flat pads with zeros and cuts in equal parts" {
	mount_small
	equal "$(by_rank flat=4 model/b)" "0 1|2 3|4 0|0 0"
	equal "$(row model/w shape flat_start <mnt/views/flat=3/rank2/index.tsv)" "[7] 14"
	equal "$(by_rank flat=2 optim/b/step)" "3|3"
}

@test "tp cuts the parameters that split names, with their states, and replicates the rest" {
	mount_small
	equal "$(by_rank 'tp=4,split=*w:1' optim/w/exp_avg_sq)" "0 4 8 12 16|1 5 9 13 17|2 6 10 14 18|3 7 11 15 19"
	equal "$(by_rank 'tp=2,split=*w:1' model/b)" "0 1 2 3 4|0 1 2 3 4"
}

@test "in a mesh, ranks are in row-major order and the last term is cut first" {
	mount_small
	equal "$(by_rank 'dim0=2,tp=2,split=*b:0' model/b)" "0 1|3|2|4"
	equal "$(by_rank dim0=2,dim1=2 model/w)" "0 1 4 5 8 9|2 3 6 7 10 11|12 13 16 17|14 15 18 19"
}

@test "a view of 4,096 ranks serves its last" {
	mount_small
	equal "$(row model/w shape <mnt/views/dim0=4096/rank4095/index.tsv)" "[0,4]"
	equal "$(floats mnt/views/dim0=4096/rank4/model/w.bin)" "16 17 18 19"
}

@test "a rank's file needs only the rank files that hold its bytes" {
	forge 'dcp("ckpt", {"model": {"w": T([8], ways=4)}})'
	slowfs ckpt mirror 0 __3_0.distcp
	mount_at mnt mirror
	equal "$(floats mnt/views/dim0=2/rank0/model/w.bin)" "0 1 2 3"
	fails cat mnt/views/dim0=2/rank1/model/w.bin
}

@test "dtype rounds to nearest even, and leaves integers and 0-dim states alone" {
	forge '
w = T([6], [1, 1 + 2**-8, 1 + 3 * 2**-8, -0.0, 3.4e38, inf])
state = training({"w": w}, stepped=["w"])
state["model"]["count"] = T([2], dtype="int64")
dcp("ckpt", state)'
	mount_at mnt ckpt
	equal "$(numbers x2 mnt/views/dtype=bfloat16/model/w.bin)" "3f80 3f80 3f82 8000 7f80 7f80"
	equal "$(numbers x2 mnt/views/dtype=float16/model/w.bin)" "3c00 3c04 3c0c 8000 7c00 7c00"
	equal "$(numbers x2 mnt/views/dtype=float16,dim0=2/rank1/model/w.bin)" "8000 7c00 7c00"
	equal "$(columns dtype <mnt/views/dtype=float16/index.tsv | xargs)" "int64 float16 float16 float16 float32"
}

@test "weights=master puts the masters in model/, where there are any" {
	mount_case "$ZERO2"
	cmp mnt/views/weights=master/model/embed.weight.bin mnt/optim/embed.weight/fp32.bin
	cmp mnt/views/weights=master/model/pos.weight.bin mnt/model/pos.weight.bin
	cmp mnt/views/weights=master,dtype=bfloat16/model/embed.weight.bin mnt/model/embed.weight.bin
}

@test "only and skip keep and drop tensors" {
	mount_case "$FSDP"
	equal "$(columns path <'mnt/views/only=*gate*,skip=*_sq/index.tsv' | xargs)" \
		"model/gate.weight optim/gate.weight/exp_avg optim/gate.weight/step"
	equal "$(listing 'mnt/views/only=*gate*,only=*freqs/model')" "freqs.npy gate.weight.npy"
	[[ ! -e 'mnt/views/skip=*gate*/model/gate.weight.npy' ]]
}

@test "rename replaces a prefix in the tree, the groups and the exports" {
	mount_case "$FSDP"
	view=mnt/views/rename=layers.:blocks.
	sed 's,/layers\.,/blocks.,' "$FSDP/expected.tsv" >renamed.tsv
	matches $view renamed.tsv
	json_has $view/param_groups.json '[.[].params[]] | any(. == "blocks.0.w1.bias") and all(startswith("layers") | not)'
	mount_at again $view/export/state.pt
	matches again renamed.tsv
}

@test "--view reads a spec from a file, which may hold a slash" {
	printf 'only=optim/w/*\ndim0=5\n' >spec.txt
	mount_small --view mine=spec.txt
	equal "$(listing mnt/views)" "@mine saved"
	equal "$(floats mnt/views/@mine/rank1/optim/w/exp_avg.bin)" "4 5 6 7"
	equal "$(columns path <mnt/views/@mine/index.tsv | xargs)" "$(echo optim/w/{exp_avg,exp_avg_sq,step})"
	refused ckptfs ls --view mine=absent.txt ckpt
	says absent.txt
}

@test "a bad spec is ENOENT, with the reason in problems.txt" {
	mount_small
	for spec in dim0=0 dim0=-1 dim0=two dim99=2 flat= dtype=float7 colour=red 'split=w:0' weights=ema rename=w; do
		fails stat "mnt/views/$spec"
		says "No such file"
		problems_say "$spec"
	done
	refused ckptfs cat ckpt views/dtype=float7/model/w.bin
	says float7
}

@test "a rename that would merge two tensors is refused" {
	mount_small
	fails stat mnt/views/rename=w:b/model/b.npy
	problems_say rename=w:b
}

@test "Adafactor's factors follow their own axis" {
	forge '
state = {"step": T([], [3]), "row_var": T([4, 1]), "col_var": T([1, 6])}
dcp("ckpt", {"model": {"w": T([4, 6])}, "optim": {"state": {"w": state}}})'
	mount_at mnt ckpt
	equal "$(by_rank dim0=2 optim/w/row_var) / $(by_rank dim0=2 optim/w/col_var)" "0 1|2 3 / 0 1 2 3 4 5|0 1 2 3 4 5"
	equal "$(by_rank dim1=2 optim/w/row_var) / $(by_rank dim1=2 optim/w/col_var)" "0 1 2 3|0 1 2 3 / 0 1 2|3 4 5"
}

@test "TorchRec: a row-wise view cuts row-wise state and repeats iter" {
	mount_case "$FIXTURES/torchrec-rowwise-adagrad"
	state=optim/sparse.embedding_bags.by_row.weight/by_row
	cat mnt/views/dim0=5/rank*/$state.momentum1.bin | cmp - mnt/$state.momentum1.bin
	equal "$(cat mnt/views/dim0=5/rank*/$state.iter.bin | numbers d8)" "3 3 3 3 3"
}

@test "a state with no exact cut is left out of the ranks, and the view says why" {
	mount_case "$FIXTURES/torchrec-rowwise-adagrad"
	state=optim/sparse.embedding_bags.by_column.weight/by_column.momentum1
	[[ -e mnt/views/dim0=2/$state.npy && ! -e mnt/views/dim0=2/rank0/$state.npy ]]
	exits 0 cat mnt/views/dim0=2/problems.txt
	says by_column.momentum1
}

@test "views/saved shows each piece under the rank that wrote it, read-only" {
	forge 'dcp("ckpt", {"model": {"w": T([6], chunks=[(0, [0], [1]), (1, [1], [3]), (0, [4], [2])])}})'
	mount_at mnt ckpt --allow-overwrite
	equal "$(listing mnt/views/saved/rank0/model)" "w@0.npy w@1.npy"
	equal "$(floats mnt/views/saved/rank0/model/w@1.bin) / $(floats mnt/views/saved/rank1/model/w.bin)" "4 5 / 1 2 3"
	fails dd if=/dev/zero of=mnt/views/saved/rank1/model/w.bin bs=12 count=1
	equal "$(floats mnt/model/w.bin)" "0 1 2 3 4 5"
}
