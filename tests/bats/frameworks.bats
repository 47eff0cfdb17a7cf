#!/usr/bin/env bats
# What is particular to DeepSpeed, TorchRec and torch_xla.

load helpers

@test "DeepSpeed: the save folder and its tag folder give one tree" {
	mount_at mnt "$ZERO2/ckpt/global_step3"
	matches mnt "$ZERO2/expected.tsv"
	json_has mnt/info.json '.world_size == 4 and (.format | test("deepspeed|zero"; "i"))'
}

@test "DeepSpeed: latest is resolved once, and info.json names the other tags" {
	copy_case "$ZERO2"
	cp -r "$FIXTURES/deepspeed-zero1-bf16/ckpt/global_step3" ckpt/warm-up
	mount_at mnt ckpt
	json_has mnt/info.json 'any(..; . == "warm-up")'
	printf warm-up >ckpt/latest
	matches mnt "$ZERO2/expected.tsv"
	mount_at second ckpt
	matches second "$FIXTURES/deepspeed-zero1-bf16/expected.tsv"
}

@test "DeepSpeed: a latest that names no folder is reported" {
	copy_case "$ZERO2"
	cp -r ckpt/global_step3 ckpt/global_step6
	printf global_step9 >ckpt/latest
	refused ckptfs ls ckpt
	says latest global_step9
}

@test "DeepSpeed: under ZeRO-3, model/ holds the masters" {
	mount_case "$FIXTURES/deepspeed-zero3-subgroups"
	cmp mnt/model/embed.weight.bin mnt/optim/embed.weight/fp32.bin
}

@test "DeepSpeed: tensor-parallel shards with no record of the cut are not guessed" {
	copy_case "$FIXTURES/deepspeed-autotp-zero1"
	forge 'for path in Path("ckpt").glob("*/*model_states.pt"): drop_key(path, "universal_checkpoint_info")'
	mount_at mnt ckpt
	silent find mnt/model mnt/optim -path '*q_proj*' -type f
	equal "$(find mnt/extra -name '*layers.0.self_attn.q_proj.weight.npy' | wc -l)" 2
	problems_say 'tensor.parallel' extra/
}

@test "DeepSpeed: without param_shapes, a lost rank leaves the buffers unnamed" {
	copy_case "$FIXTURES/deepspeed-v015-moe"
	rm ckpt/*/zero_pp_rank_0_*
	mount_at mnt ckpt
	silent find mnt/ -path 'mnt/optim/*' -type f
	problems_say zero_pp_rank_0_mp_rank_00_optim_states.pt
}

@test "DeepSpeed: lost tensor-parallel files are not taken for sequence parallelism" {
	copy_case "$FIXTURES/deepspeed-autotp-zero1"
	rm ckpt/*/*mp_rank_01*
	exits 1 ckptfs check ckpt
	says mp_rank_01
}

@test "DeepSpeed: universal/ refuses experts that it cannot share out, and a lost folder of them is noticed" {
	local moe=$FIXTURES/deepspeed-v015-moe/ckpt
	refused ckptfs export "$moe" 'views/skip=*experts.1.*/export/universal' out
	says ep_size --inexact
	ckptfs export "$moe" export/universal out
	rm -r out/*/zero/*experts.1.bias
	exits 1 ckptfs check out
	says experts.1.bias experts.3.bias
}

@test "DeepSpeed: state that was offloaded to NVMe is reported" {
	copy_case "$FIXTURES/deepspeed-zero3-subgroups"
	mkdir -p ckpt/global_step3/offloaded_tensors/rank0
	head -c 4096 /dev/zero >ckpt/global_step3/offloaded_tensors/rank0/0_exp_avg.tensor.swp
	mount_at mnt ckpt
	problems_say 'NVMe|offload'
}

@test "DeepSpeed: the loss of ZeRO-3's last rank is noticed" {
	copy_case "$FIXTURES/deepspeed-zero3-subgroups"
	rm ckpt/global_step3/*rank_2_*
	mount_at mnt ckpt
	problems_say rank_2_mp_rank_00_optim_states.pt
	equal "$(row optim/embed.weight/exp_avg shape origin <mnt/index.tsv)" "[37,13] damaged"
	fails cat mnt/optim/embed.weight/exp_avg.bin
	says "Input/output error"
}

@test "rank files of plain tensors, with no record of a cut, are not guessed" {
	forge 'for rank in (0, 1): torch_save(f"ckpt/model_world_size_2_rank_{rank}.pt", {"w": T([2], start=2 * rank)})'
	mount_at mnt ckpt --form bin
	equal "$(find mnt/extra -name '*w.bin' -exec cat {} + | distinct -)" "0 1 2 3"
	[[ ! -e mnt/model/w.bin ]]
	problems_say rank extra/
}

@test "TorchRec: a state's name holds a dot, and a column-sharded table's row-wise state is as saved" {
	mount_case "$FIXTURES/torchrec-rowwise-adagrad"
	table=optim/sparse.embedding_bags.by_column.weight
	equal "$(listing mnt/$table)" "by_column.iter.npy by_column.momentum1.npy by_column.prev_iter.npy"
	equal "$(row $table/by_column.momentum1 shape shards <mnt/index.tsv)" "[15] 3"
}

@test "torch_xla: one file holds the chunks of many devices" {
	mount_case "$FIXTURES/xla-spmd"
	equal "$(sqlite3 "$(jq -r .index mnt/info.json)" "SELECT count(*) > 1, count(DISTINCT file) FROM shards
		WHERE path = 'optim/up.weight/exp_avg'")" "1|1"
	equal "$(row optim/up.weight/exp_avg named_by <mnt/index.tsv)" user
}
