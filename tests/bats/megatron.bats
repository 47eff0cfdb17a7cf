#!/usr/bin/env bats
# Megatron's checkpoints. The values of the sound fixtures are tested in fixtures.bats, and the mixes of parallelism in
# tests/interop/megatron.

load helpers

BUCKETS=$FIXTURES/megatron-dp-reshardable
LEGACY=$FIXTURES/megatron-legacy
PLAIN=$FIXTURES/megatron-torch-dist

# spoil_master FQN ELEMENT: flips the sign of an element of a master in ./ckpt.
spoil_master() {
	ckptfs cat ckpt "optim/$1/fp32.bin" >master
	forge "
wanted = Path('master').read_bytes()[4 * $2:][:8]
for file in Path('ckpt').rglob('*.*'):
    file.write_bytes(file.read_bytes().replace(wanted, wanted[:3] + bytes([wanted[3] ^ 128]) + wanted[4:]))"
}

# is_partial CASE FILE: ./ckpt has lost all or some of the file.
is_partial() {
	mount_at mnt ckpt
	serves_no_wrong_byte "$1/expected.tsv"
	grep -q '^optim/.*/exp_avg$' served
	(($(wc -l <served) < $(wc -l <"$1/expected.tsv")))
	problems_say "$2"
	exits 1 ckptfs check ckpt
	fusermount3 -u mnt
}

@test "every layout has the run's values, and groups that list their members" {
	for case in "$BUCKETS" "$LEGACY" "$FIXTURES/megatron-model-space"; do
		exits 0 ckptfs info "$case/ckpt"
		says 'Megatron torch'
		ckptfs cat "$case/ckpt" extra/args.json | grep -q '"tensor_model_parallel_size": 2'
		ckptfs cat "$case/ckpt" extra/opt_param_scheduler.json | jq -e '.max_lr == 0.02'
		ckptfs cat "$case/ckpt" extra/iteration.json | jq -e '. == 3'
		ckptfs cat "$case/ckpt" param_groups.json >groups
		json_has groups 'map(.wd_mult) == [1, 0] and (map(.params | map(test("norm|bias")) | unique) == [[false], [true]])'
	done
}

@test "buckets and rank files are not listed twice, and still open" {
	bucket='optimizer.distributed.dp_group_idx_1.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0.exp_avg'
	mount_at buckets "$BUCKETS/ckpt"
	mount_at legacy "$LEGACY/ckpt"
	[[ -s buckets/extra/$bucket.npy ]]
	[[ -s legacy/extra/model_optim_rng/rank1/model/output_layer.weight.npy ]]
	silent find buckets/extra legacy/extra -name '*.npy' ! -path '*/rng_state/*'
	silent awk '/^extra/ && !/rng_state/' buckets/index.tsv legacy/index.tsv
	ckptfs cat "$FIXTURES/megatron-model-space/ckpt" extra/common/args.json | grep -q hidden_size
}

@test "a save folder mounts as a run, and commands follow its tracker" {
	mkdir save
	copy_case "$PLAIN" save/iter_0000003
	copy_case "$BUCKETS" save/iter_0000002
	copy_case "$LEGACY" save/release
	echo 2 >save/latest_checkpointed_iteration.txt
	add_bom_and_crlf save/latest_checkpointed_iteration.txt
	mount_at mnt save
	[[ -d mnt/iter_0000002/model && -d mnt/iter_0000003/model && -d mnt/release/model ]]
	exits 0 ckptfs diff save "$BUCKETS/ckpt"
	ckptfs cat save model/output_layer.weight.bin | cmp - mnt/iter_0000002/model/output_layer.weight.bin
	ckptfs cat save iter_0000003/model/output_layer.weight.bin | cmp - mnt/iter_0000003/model/output_layer.weight.bin
	echo release >save/latest_checkpointed_iteration.txt
	exits 0 ckptfs diff save "$LEGACY/ckpt"
	echo 3 >save/latest_checkpointed_iteration.txt
	ckptfs convert save out --like save
	exits 0 ckptfs diff out "$PLAIN/ckpt" model optim
	echo 4 >save/latest_checkpointed_iteration.txt
	refused ckptfs ls save
	says 'names iter_0000004, which is not there'
	: >save/latest_checkpointed_iteration.txt
	refused ckptfs ls save
	says 'neither a number'
}

@test "torch_dist: a lost or halved file costs only what it held" {
	copy_case "$BUCKETS"
	file=$(cd ckpt && echo __3_*.distcp)
	halve "ckpt/${file%% *}"
	is_partial "$BUCKETS" __3_
	rm ckpt/__3_*
	is_partial "$BUCKETS" __3_
}

@test "legacy: a lost or halved file costs only what it held" {
	for file in mp_rank_01_000/distrib_optim.pt mp_rank_00_001/model_optim_rng.pt; do
		rm -rf ckpt
		copy_case "$LEGACY"
		halve "ckpt/$file"
		is_partial "$LEGACY" "$file"
		rm "ckpt/$file"
		is_partial "$LEGACY" "$file"
	done
}

@test "legacy: the layers after a lost stage keep their numbers" {
	copy_case "$LEGACY"
	rm -r ckpt/mp_rank_0?_000
	is_partial "$LEGACY" mp_rank_00_000
	grep -q '^optim/decoder.layers.1.mlp.linear_fc1.weight/exp_avg$' served
}

@test "states whose masters do not round to the weights stay unnamed" {
	for case in "$BUCKETS" "$LEGACY"; do
		rm -rf ckpt
		copy_case "$case"
		spoil_master embedding.word_embeddings.weight 0
		mount_at mnt ckpt
		has_values mnt <(grep ^model/ "$case/expected.tsv")
		silent awk '/^optim/' mnt/index.tsv
		grep -q '^extra/.*exp_avg_sq' mnt/index.tsv
		problems_say 'master of embedding.word_embeddings.weight .* does not round'
		exits 1 ckptfs check ckpt
		refused ckptfs convert ckpt out --to megatron
		fusermount3 -u mnt
	done
}

@test "opening samples the masters, and check compares all" {
	copy_case "$BUCKETS"
	spoil_master decoder.layers.self_attention.linear_qkv.weight 150
	silent ckptfs cat ckpt problems.txt
	exits 1 ckptfs check ckpt
	says '1 of its .* do not round to those of model/decoder.layers.self_attention.linear_qkv.weight'
}

@test "shifted states are not converted, with or without their masters" {
	refused ckptfs convert "$MISHAPS/megatron-writer-bug/ckpt" out --to megatron --as 'skip=optim*fp32'
	says shifted
}

@test "export/dcp refuses a changed state that Megatron would take from a bucket" {
	state=optim/decoder.final_layernorm.weight
	mount_at mnt "$BUCKETS/ckpt" --allow-overwrite
	cp mnt/$state/exp_avg_sq.npy other.npy
	cp other.npy mnt/$state/exp_avg.npy
	refused ckptfs export "$BUCKETS/ckpt" export/dcp out
	says 'exp_avg has changed'
}

@test "legacy: grouped experts are numbered through the ranks, and an unknown module is not guessed" {
	forge "
args = instance('argparse', 'Namespace', tensor_model_parallel_size=2, expert_model_parallel_size=2, num_experts=4)
for tp, ep in itertools.product(range(2), range(2)):
    experts = 'decoder.layers.0.mlp.experts'
    model = {'decoder.layers.0.mixer.D': T([2], start=tp)}
    model |= {f'{experts}.linear_fc1.weight{i}': T([2, 1], start=100 * (2 * ep + i) + 10 * tp) for i in range(2)}
    model |= {f'{experts}.linear_fc2.weight{i}': T([1, 1], start=100 * (2 * ep + i) + 10 * tp) for i in range(2)}
    torch_save(f'iter/mp_rank_0{tp}_00{ep}/model_optim_rng.pt', {'args': args, 'model': model})"
	mount_at mnt iter
	expert=mnt/model/decoder.layers.0.mlp.experts.local_experts.3
	equal "$(floats <$expert.linear_fc1.weight.bin)" '300 310 301 311'
	equal "$(floats <$expert.linear_fc2.weight.bin)" '300 310'
	[[ ! -e mnt/model/decoder.layers.0.mixer.D.npy ]]
	problems_say 'mixer.D: the files do not say'
	grep -q ^extra/model_optim_rng/rank2/model/decoder.layers.0.mixer.D mnt/index.tsv
}

@test "groups of the run's own design list no members" {
	copy_case "$PLAIN"
	forge "
groups = [{'wd_mult': 1.0, 'lr_mult': factor, 'step': 3} for factor in (1.0, 0.1)]
torch_save('ckpt/common.pt', {'optimizer': {'optimizer': {'param_groups': groups}}})"
	mount_at mnt ckpt
	json_has mnt/param_groups.json 'map(.params) == [[], []]'
	problems_say 'groups of its own design'
}

@test "fsdp_dtensor has groups and a step" {
	forge "
fc1, norm = 'decoder.layers.0.mlp.linear_fc1.weight', 'decoder.final_layernorm.weight'
model = {f'module.{name}': T([4], ways=2) for name in (fc1 + '_w', fc1 + '_v', norm)}
states = {f'module.{name}': {'exp_avg': T([4], start=10, ways=2), 'exp_avg_sq': T([4], ways=2)} for name in model}
meta = {f'module.module.{name}': {'lr': 0.5, 'wd_mult': wd, 'step': 7} for name, wd in ((fc1, 1.0), (norm, 0.0))}
args = instance('argparse', 'Namespace', ckpt_format='fsdp_dtensor')
optimizer = {'state': states, 'param_to_group_meta': meta}
dcp('iter', {'args': args, 'checkpoint_version': 3.0, 'iteration': 7, 'model': model, 'optimizer': optimizer})"
	mount_at mnt iter
	exits 0 ckptfs info iter
	says 'Megatron fsdp_dtensor'
	json_has mnt/param_groups.json 'map([.wd_mult, (.params | length)]) == [[1, 2], [0, 1]]'
	equal "$(floats <mnt/optim/decoder.layers.0.mlp.linear_fc1.weight_v/exp_avg.bin)" '10 11 12 13'
	equal "$(numbers d8 mnt/optim/decoder.final_layernorm.weight/step.bin)" 7
	[[ -e mnt/model/decoder.layers.0.mlp.linear_fc1.weight_v.bin ]]
	silent cat mnt/problems.txt
}

@test "Megatron-Bridge's run_config.yaml gives the arguments" {
	copy_case "$PLAIN"
	forge "torch_save('ckpt/train_state.pt', {'consumed_train_samples': T([], [96], 'int64')})"
	cat >ckpt/run_config.yaml <<-'EOF'
		_target_: megatron.bridge.training.config.ConfigContainer
		model:
		  activation_func:
		    _call_: false
		    _target_: torch.nn.functional.silu
		  autocast_dtype: &id001
		    _call_: false
		    _target_: torch.bfloat16
		  gated_linear_unit: true
		  layernorm_epsilon: 1.0e-05
		  num_attention_heads: 2
		  num_moe_experts: null
		  num_query_groups: 1
		  params_dtype: *id001
		  share_embeddings_and_output_weights: false
		  window_size:
		  - 127
		  - 0
		train:
		  global_batch_size: 32
	EOF
	add_bom_and_crlf ckpt/run_config.yaml
	ckptfs cat ckpt extra/args.json >args
	json_has args '.swiglu and .group_query_attention and .untie_embeddings_and_output_weights and has("num_experts")'
	json_has args '.layernorm_epsilon == 1e-5 and .params_dtype == "torch.bfloat16" and .window_size == [127, 0]'
	json_has args '.global_batch_size == 32 and .consumed_train_samples == 96 and .padded_vocab_size == 14'
	echo 'model: [' >ckpt/run_config.yaml
	mount_at mnt ckpt
	problems_say 'run_config.yaml: is not YAML: line 2'
	has_values mnt "$PLAIN/expected.tsv"
}
