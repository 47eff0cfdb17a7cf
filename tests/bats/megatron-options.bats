#!/usr/bin/env bats
# Megatron's options and names that no fixture has. The checkpoints here are forged after its source code.

load helpers

CASES=$ROOT/tests/architectures

# fsdp FOLDER [ARGUMENTS]: an fsdp_dtensor save of a Mixtral with grouped experts. ARGUMENTS are Python's keywords.
fsdp() {
	forge "
layer = 'decoder.layers.0.'
shapes = {'embedding.word_embeddings.weight': [4, 2], 'decoder.final_layernorm.weight': [2]}
shapes |= {layer + 'self_attention.linear_qkv.weight': [6, 2], layer + 'self_attention.linear_proj.weight': [2, 2]}
shapes |= {layer + 'self_attention.linear_qkv.layer_norm_weight': [2], layer + 'pre_mlp_layernorm.weight': [2]}
shapes |= {layer + 'mlp.router.weight': [2, 2]}
for i in range(2):
    shapes |= {f'{layer}mlp.experts.linear_fc1.weight{i}_{half}': [1, 2] for half in 'wv'}
    shapes |= {f'{layer}mlp.experts.linear_fc2.weight{i}': [2, 1]}
model = {f'module.{name}': T(shape, start=100 * i) for i, (name, shape) in enumerate(shapes.items())}
states = {f'module.{name}': {'exp_avg': t, 'exp_avg_sq': t} for name, t in model.items()}
group = dict(lr=0.5, max_lr=0.5, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0, wd_mult=1.0, step=7, bias_correction=True)
meta = {name.removesuffix('_w').removesuffix('_v'): group for name in states}
args = dict(ckpt_format='fsdp_dtensor', use_megatron_fsdp=True, num_layers=1, hidden_size=2, num_attention_heads=1)
args |= dict(vocab_size=3, ffn_hidden_size=1, num_experts=2, moe_router_topk=1, global_batch_size=1, norm_epsilon=1e-5)
args = instance('argparse', 'Namespace', **args | dict(${2-}))
optimizer = {'state': states, 'param_to_group_meta': meta}
dcp('$1', {'args': args, 'checkpoint_version': 3.0, 'iteration': 7, 'model': model, 'optimizer': optimizer})"
}

@test "fsdp_dtensor's halves and grouped experts are mapped, and joined for torch_dist" {
	fsdp iter "moe_router_load_balancing_type=['aux_loss', 'seq_aux_loss']"
	mount_at mnt iter
	expert=model.layers.0.block_sparse_moe.experts.1
	equal "$(cat mnt/views/arch=hf/model/$expert.w{1,3,2}.weight.bin | floats)" '1000 1001 1100 1101 1200 1201'
	equal "$(floats <mnt/views/arch=hf/optim/$expert.w3.weight/exp_avg.bin)" '1100 1101'
	ckptfs export iter views/arch=hf/export/state.pt hf.pt
	equal "$(ckptfs sum hf.pt --as arch=megatron --like iter '*experts*' | sort)" "$(ckptfs sum iter '*experts*' | sort)"
	exits 0 ckptfs convert iter out --to megatron
	says 'leave out --use-megatron-fsdp'
	equal "$(ckptfs cat out/iter_* optim/decoder.layers.mlp.experts.experts.linear_fc1.weight/exp_avg.bin | floats)" \
		'700 701 800 801 1000 1001 1100 1101'
	equal "$(ckptfs cat out/iter_* model/embedding.word_embeddings.weight.bin | floats)" '0 1 2 3 4 5 6 7'
}

@test "options that no config.json can express are refused" {
	count=0
	for options in moe_mlp_glu_interleave_size=32 "moe_router_load_balancing_type='sinkhorn'" \
		'rotary_seq_len_interpolation_factor=2, use_rope_scaling=True'; do
		fsdp "iter$((++count))" "$options"
		refused ckptfs convert "iter$count" out --to hf
		says "${options%%=*}"
	done
}

@test "a config.json with another scaling of RoPE by the same factor is refused" {
	fsdp iter use_rope_scaling=True
	ckptfs convert iter out --to hf
	mkdir assets
	for change in low_freq_factor=2 'rope_type="yarn"'; do
		jq ".rope_scaling.$change" out/config.json >assets/config.json
		refused ckptfs convert iter other --to hf --hf-assets assets
		says "${change%%=*}"
	done
}

@test "a job that would compute something else is refused, under an option's old name too" {
	fsdp iter
	for flag in '--rotary-percent 0.5' --qk-l2-norm '--norm-epsilon 1e-6'; do
		refused ckptfs convert iter out --to megatron --megatron-args "$flag"
		says "the source's model needs"
	done
	for flag in '--softmax-type off-by-one' --apply-layernorm-1p; do
		refused ckptfs convert "$FIXTURES/safetensors-hf-trainer/ckpt" out --to megatron --megatron-args "$flag"
		says "the source's model needs"
	done
}

@test "a key that config.json lacks, or that its model passes over, counts as in transformers" {
	source=$FIXTURES/safetensors-hf-trainer/ckpt
	mkdir assets
	jq 'del(.rms_norm_eps) | .sliding_window = 4' "$source/config.json" >assets/config.json
	exits 0 ckptfs convert "$source" out --to megatron --hf-assets assets --dry-run
	says '--norm-epsilon 1e-06 '
	never_says --window-size
	jq '.model_type = "mistral"' "$source/config.json" >assets/config.json
	exits 0 ckptfs convert "$source" out --to megatron --hf-assets assets --dry-run
	says '--window-size 4095,0 '
}

@test "another trainer is told of the options that only shape the training" {
	exits 0 ckptfs convert "$CASES/megatron-moe-dp-reshardable/ckpt" out --to dcp
	says 'trained with .moe_aux_loss_coeff. 0.01'
}

@test "between Megatron's own names, the padding keeps its values" {
	legacy=$(compgen -G "$CASES/megatron-legacy/ckpt/iter_*")
	for rows in 22 24 26; do
		ckptfs export "$legacy" views/arch=hf/export/state.pt "hf$rows.pt"
		sed "s/^size vocab = .*/&\nsize padding = $((rows - 21))/" "$ROOT/src/mapping/maps/megatron.map" >padded.map
		ckptfs export "hf$rows.pt" views/arch=megatron/export/state.pt "like$rows.pt" --map padded.map \
			--hf-assets "$CASES/megatron-legacy/hf"
		for path in model/output_layer.weight:32 optim/output_layer.weight/exp_avg:64; do
			ckptfs cat "$legacy" "${path%:*}.bin" >wanted
			truncate -s $((rows * ${path#*:})) wanted
			ckptfs cat "$legacy" "views/arch=megatron/${path%:*}.bin" --like "like$rows.pt" | cmp - wanted
		done
	done
}

@test "the RoPE that early releases of Megatron-Bridge scale by themselves is in the arguments" {
	copy_case "$FIXTURES/megatron-torch-dist"
	echo 'model: {rope_scaling: false, rope_scaling_factor: 1.0, scale_factor: 32.0, old_context_len: 8192}' >ckpt/run_config.yaml
	ckptfs cat ckpt extra/args.json >args
	json_has args '.use_rope_scaling and .rope_scaling_factor == 32'
}
