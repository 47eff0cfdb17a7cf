#!/usr/bin/env bats
# ckptfs edit, status, and revert of edits. tests/interop/convert/test_edits.py trains on after each edit.

load helpers

# Untied, with two layers, config.json, AdamW in two groups and a scheduler.
TRAINER=$FIXTURES/safetensors-hf-trainer/ckpt
EMBED=model.embed_tokens.weight

setup() {
	common_setup
	copy_case "$FSDP"
}

# same PATH SAVED_PATH [CKPT]: the edited checkpoint has at the first path what was saved at the second.
same() {
	ckptfs cat "${3:-ckpt}" "$1.bin" >ours
	ckptfs cat --no-overlay "${3:-ckpt}" "$2.bin" | cmp - ours
}

members() {
	ckptfs cat "$1" param_groups.json | jq -r ".[${2:-0}].params | join(\" \")"
}

changes() {
	ckptfs status "${1:-ckpt}" | columns change what | paste -sd,
}

version() {
	sqlite3 "$(ckptfs info --json ckpt | jq -r .overlay)/overlay.sqlite" 'PRAGMA user_version'
}

# grown PATH ROWS COLUMNS AXIS N mean|zero: a float32 matrix of ckpt is the saved one with such new rows.
grown() {
	ckptfs cat --no-overlay ckpt "$1.bin" >old
	ckptfs cat ckpt "$1.bin" >new
	python3 - "${@:2}" <<'PYTHON'
import array, sys
rows, columns, axis, size = map(int, sys.argv[1:5])
old = array.array("f", open("old", "rb").read())
lines = [list(old[at:at + columns]) for at in range(0, rows * columns, columns)]
flip = (lambda matrix: [list(line) for line in zip(*matrix)]) if axis else (lambda matrix: matrix)
lines = flip(lines)
assert any(old)
row = [sum(each) / len(lines) if sys.argv[5] == "mean" else 0 for each in zip(*lines)]
wanted = array.array("f", sum(flip((lines + [row] * size)[:size]), []))
assert wanted.tobytes() == open("new", "rb").read()
PYTHON
}

@test "--resize grows a weight, its unmarked tie and its moments, and leaves the checkpoint alone" {
	before=$(snapshot ckpt)
	ckptfs edit ckpt --resize output.weight:0=16 --resize model/gate.weight:1=9 --resize layers.0.w1.weight:0=4
	for path in model/output.weight model/tok_embeddings.weight optim/tok_embeddings.weight/exp_avg_sq; do
		grown "$path" 13 6 0 16 mean
	done
	grown optim/tok_embeddings.weight/exp_avg 13 6 0 16 zero
	grown model/gate.weight 3 6 1 9 mean
	grown optim/gate.weight/exp_avg 3 6 1 9 zero
	grown optim/layers.0.w1.weight/exp_avg 10 6 0 4 zero
	same optim/gate.weight/step optim/gate.weight/step
	equal "$(ckptfs ls ckpt | row model/output.weight shape origin)" "[16,6] edited"
	equal "$(snapshot ckpt)" "$before"
}

@test "a resized or set weight is its master, rounded, and a stale master is still noticed" {
	copy_case "$ZERO2" zero
	forge 'npy("norm.npy", T([13], [0.1 + i for i in range(13)]))'
	ckptfs edit zero --resize embed.weight:0=40 --set norm.weight=norm.npy --copy-layer 0:1
	for name in embed.weight norm.weight blocks.1.up.weight; do
		ckptfs cat zero "views/dtype=bfloat16/optim/$name/fp32.bin" >rounded
		ckptfs cat zero "model/$name.bin" | cmp - rounded
	done
	ckptfs cat zero model/head.weight.bin | cmp - <(ckptfs cat zero model/embed.weight.bin)
	ckptfs cat zero optim/norm.weight/fp32.npy | tail -c 52 | cmp - <(tail -c 52 norm.npy)
	ckptfs convert zero universal --to universal

	forge 'state = training({"layers.0.w": T([2]), "layers.1.w": T([2])}, stepped=["layers.1.w"])
state["optim"]["state"]["layers.1.w"]["fp32"] = T([2], [7, 8])
dcp("stale", state)'
	ckptfs edit stale --drop-layer 0
	refused ckptfs convert stale out --to hf
	says stale
}

@test "layers are renumbered with their states, their groups and config.json" {
	ckptfs edit "$TRAINER" --copy-layer 1:0 --copy-layer 1:3 --drop-layer 2
	for pair in 0:1 1:0 2:0; do
		same "model/model.layers.${pair%:*}.mlp.up_proj.weight" "model/model.layers.${pair#*:}.mlp.up_proj.weight" "$TRAINER"
		same "optim/model.layers.${pair%:*}.self_attn.k_proj.weight/exp_avg" "optim/model.layers.${pair#*:}.self_attn.k_proj.weight/exp_avg" "$TRAINER"
	done
	equal "$(members "$TRAINER" 1)" "$(echo model.layers.{0,1,2}.{input,post_attention}_layernorm.weight) model.norm.weight"
	ckptfs convert "$TRAINER" out --to trainer
	equal "$(diff "$TRAINER/config.json" out/config.json | grep '^>')" '>   "num_hidden_layers": 3,'
	ckptfs check out
	ckptfs diff "$TRAINER" out model optim
}

@test "the lists of config.json follow the layers, and --hf-assets gives one that the checkpoint lacks" {
	mkdir assets
	echo '{"model_type": "x", "text_config": {"num_hidden_layers": 2, "layer_types": ["a", "b"], "mlp_only_layers": [1],
		"eps": 1e-05, "scale": 2.0, "first_k_dense_replace": 1}, "vision_config": {"num_hidden_layers": 2}}' >assets/config.json
	exits 0 ckptfs edit ckpt --copy-layer 0:1 --dry-run
	says 'no config.json.*--hf-assets'
	ckptfs edit ckpt --copy-layer 0:1 --hf-assets assets
	ckptfs cat ckpt export/hf/config.json >config.json
	json_has config.json '.vision_config.num_hidden_layers == 2 and .text_config == {"num_hidden_layers": 3, "eps": 1e-05,
		"layer_types": ["a", "a", "b"], "mlp_only_layers": [2], "scale": 2, "first_k_dense_replace": 2}'
	grep -q '"scale": 2.0' config.json
	ckptfs revert ckpt
	ckptfs edit ckpt --lr-scale 2 --hf-assets assets
	ckptfs cat ckpt model/output.weight.npy >head.npy
	ckptfs edit ckpt --drop output.weight --set model/output.weight=head.npy
	ckptfs cat ckpt export/hf/config.json >config.json
	json_has config.json '.model_type == "x" and .tie_word_embeddings == false'
}

# six_layers JSON: writes ./six, whose config.json has these members too.
six_layers() {
	rm -rf six "$XDG_DATA_HOME/ckptfs"
	forge 'safetensors("six/model.safetensors", {f"model.layers.{n}.w": T([2]) for n in range(6)})'
	echo '{"model_type": "x", "num_hidden_layers": 6}' | jq ". + $1" >six/config.json
}

@test "each key of config.json that goes by a layer's number follows, or is named" {
	six_layers '{per_layer_config: {"00": {a: 0}, "01": {a: 1}, "05": {a: 5}}, hybrid_override_pattern: "ABCDEF",
		layer_rope_theta: [range(6)], rope_scaling_layers: [1, 4], summary_idxs: [0, 1], mtp_layer_types: [range(6)]}'
	exits 0 ckptfs edit six --drop-layer 1 --copy-layer 4:0
	[[ $output != *differently* ]]
	ckptfs cat six export/hf/config.json >config.json
	json_has config.json '.per_layer_config == {"00": {a: 5}, "01": {a: 0}, "05": {a: 5}} and .rope_scaling_layers == [4]
		and .hybrid_override_pattern == "FACDEF" and .layer_rope_theta == [5, 0, 2, 3, 4, 5] and .summary_idxs == [0, 1]
		and .mtp_layer_types == [range(6)]'
	six_layers '{layer_types: [range(6)], decoder_sparse_step: 2, num_kv_shared_layers: 2, ple_layer_ids: [2],
		ratios: [range(6)], linear_attn_config: {kda_layers: [1]}}'
	exits 0 ckptfs edit six --drop-layer 1
	says 'has '{decoder_sparse_step,num_kv_shared_layers,ple_layer_ids,ratios,linear_attn_config}
	six_layers '{model_type: "gemma2"}'
	exits 0 ckptfs edit six --drop-layer 1
	says 'gemma2.*differently'
}

@test "layers for multi-token prediction are counted apart" {
	six_layers '{num_hidden_layers: 5, num_nextn_predict_layers: 1, layer_types: [range(5)]}'
	ckptfs edit six --drop-layer 1
	ckptfs cat six export/hf/config.json >config.json
	json_has config.json '.num_hidden_layers == 4 and .num_nextn_predict_layers == 1 and .layer_types == [0, 2, 3, 4]'
	ckptfs edit six --drop-layer 4
	ckptfs cat six export/hf/config.json >config.json
	json_has config.json '.num_hidden_layers == 4 and .num_nextn_predict_layers == 0'
	six_layers '{num_hidden_layers: 5}'
	exits 0 ckptfs edit six --drop-layer 1
	says 'no known key states the 6 layers'
}

@test "layers that lie in one tensor are cut along its first axis" {
	copy_case "$FIXTURES/megatron-torch-dist" stacked
	ckptfs edit stacked --copy-layer 1:0 --drop-layer 2
	for path in model/decoder.layers.mlp.linear_fc1.weight optim/decoder.layers.mlp.linear_fc1.weight/{fp32,exp_avg}; do
		ckptfs cat --no-overlay stacked "$path.bin" >old
		half=$(($(stat -c %s old) / 2))
		cmp <(ckptfs cat stacked "$path.bin") <(tail -c "$half" old && head -c "$half" old)
	done
	forge 'safetensors("scanned.safetensors", {"decoder.layers.a": T([4, 2]), "decoder.layers.b": T([3, 2])})'
	refused ckptfs edit scanned.safetensors --drop-layer 0
	says 'first axes differ' convert
}

@test "Megatron's arguments, schedule and shared step follow the edits" {
	copy_case "$FIXTURES/megatron-dp-reshardable" run
	exits 0 ckptfs edit run --copy-layer 0:1 --lr-scale 0.5 --reset-state optim
	never_says ckptfs:
	ckptfs convert run out --to megatron
	equal "$(ckptfs cat out extra/args.json | grep -c '"\(encoder_\)\?num_layers": 3')" 2
	equal "$(ckptfs cat out extra/opt_param_scheduler.json | jq -c '[.max_lr, .min_lr]')" "[0.01,0.0005]"
	equal "$(ckptfs cat out param_groups.json | jq -c '[.[].step]')" "[0,0]"
}

@test "optax's moments are resized and reset, and its count only with all of them" {
	rm -r ckpt
	copy_case "$FIXTURES/orbax-linen-adamw"
	ckptfs edit ckpt --resize Embed_0.embedding:0=30
	grown optim/Embed_0.embedding/mu 24 24 0 30 zero
	grown optim/Embed_0.embedding/nu 24 24 0 30 mean
	refused ckptfs edit ckpt --reset-state head.bias
	says 'shares extra/opt_state/1/0/count'
	ckptfs edit ckpt --reset-state optim
	ckptfs convert ckpt out --to orbax
	ckptfs diff ckpt out model optim
	equal "$(ckptfs cat ckpt extra/opt_state/1/0/count.bin | numbers d4)" 0
	same extra/opt_state/1/2/count extra/opt_state/1/2/count
}

@test "one of several stacks of layers must be named" {
	forge 'safetensors("two.safetensors", {f"{side}.block.{n}.w": T([1], [n]) for side in ("encoder", "decoder") for n in range(2)})'
	refused ckptfs edit two.safetensors --drop-layer 0
	says 'encoder.block.0' 'decoder.block.0'
	ckptfs edit two.safetensors --drop-layer decoder.block.0
	equal "$(ckptfs ls two.safetensors | columns path | xargs)" "model/decoder.block.0.w model/encoder.block.0.w model/encoder.block.1.w"
	same model/decoder.block.0.w model/decoder.block.1.w two.safetensors
}

@test "--drop takes a parameter with its states, and a tie's other name inherits them" {
	ckptfs edit ckpt --drop 'norm.*' --drop tok_embeddings.weight --drop optim/gate.weight
	exits 0 ckptfs ls ckpt
	never_says 'norm\.|/tok_embeddings|optim/gate'
	says model/gate.weight
	same optim/output.weight/exp_avg optim/tok_embeddings.weight/exp_avg
	equal "$(ckptfs cat ckpt param_groups.json | jq '[.[].params[]] | length')" 7
	refused ckptfs edit ckpt --drop 'optim/*/exp_avg'
	says reset-state
	ckptfs edit ckpt --drop optim
	equal "$(ckptfs cat ckpt param_groups.json)" "[]"
}

@test "--tie keeps the second's values and states, under the name that comes first" {
	exits 0 ckptfs edit "$TRAINER" --tie "model.layers.0.output.weight=$EMBED" --dry-run
	never_says tie_word_embeddings
	ckptfs edit "$TRAINER" --tie "$EMBED=lm_head.weight"
	same "model/$EMBED" model/lm_head.weight "$TRAINER"
	same "optim/$EMBED/exp_avg" optim/lm_head.weight/exp_avg "$TRAINER"
	[[ $(members "$TRAINER") == "$EMBED "*down_proj.weight ]]
	ckptfs convert "$TRAINER" out --to hf
	json_has out/config.json .tie_word_embeddings
	exits 0 ckptfs ls out
	never_says lm_head
	refused ckptfs edit "$TRAINER" --tie "model.norm.weight=$EMBED"
	says resize
}

@test "--reset-state gives what priming would, and ZeRO refuses steps that differ within a group" {
	ckptfs edit ckpt --reset-state 'layers.0.*' --reset-state optim/norm.weight/exp_avg
	mount_at mnt ckpt
	for path in layers.0.w1.bias/{step,exp_avg,exp_avg_sq} norm.weight/exp_avg; do
		equal "$(distinct "mnt/optim/$path.bin")" 0
	done
	same optim/norm.weight/exp_avg_sq optim/norm.weight/exp_avg_sq
	copy_case "$ZERO2" zero
	ckptfs edit zero --reset-state norm.weight
	same optim/norm.weight/fp32 optim/norm.weight/fp32 zero
	refused ckptfs convert zero out --like "$ZERO2/ckpt"
	says 'one for a whole group' reset-state
	refused ckptfs convert zero out --to universal
	says reset-state
	ckptfs edit zero --reset-state optim
	ckptfs convert zero out --like "$ZERO2/ckpt"
}

@test "--set takes tensors, values, keys of values, the groups and new parameters" {
	forge 'npy("new.npy", T([3, 12], dtype="float64")); raw("norm.bin", T([12], [5] * 12))'
	echo 9 >nine.json
	printf '\xef\xbb\xbf"gelu"\r\n' >text.json
	ckptfs cat "$TRAINER" param_groups.json | jq '.[0].eps = 0.5' >groups.json
	ckptfs edit "$TRAINER" --set param_groups.json=groups.json --set model/score.weight=new.npy --set model/model.norm.weight.bin=norm.bin \
		--set optim/lm_head.weight/step=nine.json --set extra/trainer_state/global_step=nine.json \
		--set config.json/hidden_act=text.json --set extra/generation_config.json/top_k=nine.json
	equal "$(ckptfs ls "$TRAINER" | row optim/score.weight/exp_avg dtype shape origin)" "float32 [3,12] edited"
	ckptfs convert "$TRAINER" out --to trainer
	mount_at mnt out
	equal "$(distinct mnt/model/model.norm.weight.bin) $(floats mnt/optim/lm_head.weight/step.bin)" "5 9"
	equal "$(floats mnt/model/score.weight.bin)" "$(seq -s' ' 0 35)"
	json_has mnt/param_groups.json '.[0].eps == 0.5 and (.[0].params | index("score.weight"))'
	json_has out/trainer_state.json '.global_step == 9'
	json_has out/config.json '.hidden_act == "gelu"'
	json_has out/generation_config.json '.top_k == 9'
	refused ckptfs edit "$TRAINER" --set lm_head.weight=new.npy
	says '\[3,12\].*\[37,12\]'
}

@test "a new parameter of a ZeRO run has a master and a step of its own" {
	copy_case "$ZERO2" zero
	forge 'npy("bias.npy", T([2], [0.1, 1]))'
	ckptfs edit zero --set model/extra.bias=bias.npy
	equal "$(ckptfs ls zero | row model/extra.bias dtype)" bfloat16
	[[ $(members zero 1) == *" extra.bias" ]]
	ckptfs convert zero out --to dcp
	equal "$(ckptfs cat out model/extra.bias.bin | floats) $(ckptfs cat out optim/extra.bias/step.bin | floats)" "0.1 1 0"
	refused ckptfs convert zero universal --to universal
}

@test "an average of the weights under extra/ is not left behind in silence" {
	forge 'weights = {"layers.0.w": T([2]), "layers.1.w": T([2], start=5)}
torch_save("ema.pt", {"model": weights, "ema": {f"module.{name}": T([2]) for name in weights}})'
	refused ckptfs edit ema.pt --drop-layer 0
	says 'extra/ema/module.layers.0.w' --drop
	ckptfs edit ema.pt --drop extra/ema --drop-layer 0
}

@test "--set of a missing state primes the others" {
	copy_case "$UNPRIMED" unprimed
	forge 'npy("ones.npy", T([5, 6], [1] * 30))'
	ckptfs edit unprimed --set optim/aux_head.weight/exp_avg_sq=ones.npy
	mount_at mnt unprimed
	equal "$(for state in exp_avg exp_avg_sq step; do distinct "mnt/optim/aux_head.weight/$state.bin"; done | xargs)" "0 1 0"
}

halves_rates() {
	local case=${1%%:*} filter=${1#*:*:} path
	path=$(cut -d: -f2 <<<"$1")
	copy_case "$FIXTURES/$case"
	ckptfs edit ckpt --lr-scale 0.5
	ckptfs export ckpt export/dcp dcp
	ckptfs convert ckpt like --like "$FIXTURES/$case/ckpt"
	for out in ckpt dcp like; do
		[[ $out != dcp || $case == dcp-* ]] || continue
		equal "$(ckptfs cat "$out" "$path" | jq "$filter * 2")" "$(ckptfs cat --no-overlay ckpt "$path" | jq "$filter")"
		equal "$(ckptfs cat "$out" param_groups.json | jq '.[0].lr * 2')" "$(ckptfs cat --no-overlay ckpt param_groups.json | jq '.[0].lr')"
	done
}

@test "--lr-scale reaches the scheduler, wherever it was saved, in exports too" {
	for_each halves_rates 'dcp-accelerate:extra/scheduler.json:.base_lrs[0]' 'dcp-app-state:extra/app/scheduler/base_lrs.json:.[1]' \
		'torch-lightning:extra/lr_schedulers.json:.[0]._last_lr[0]'
	exits 0 ckptfs edit "$ZERO2/ckpt" --lr-scale 2
	says "scheduler has saved no rate"
	refused ckptfs edit "$LLAMA/ckpt" --lr-scale 2
	says 'no rate'
}

@test "--lr-scale takes the rates that GreedyLR goes back to, and leaves LambdaLR's factors" {
	echo '{"last_epoch": 3, "_init_lrs": [1.0], "base_lrs": [1.0], "lr_lambdas": [{"min_lr": 0.25}]}' >scheduler.json
	ckptfs edit "$TRAINER" --set extra/scheduler=scheduler.json --lr-scale 2
	ckptfs cat "$TRAINER" extra/scheduler.json >scaled.json
	json_has scaled.json '._init_lrs == [2] and .base_lrs == [2] and .lr_lambdas[0].min_lr == 0.25'
}

@test "a rate that is written to param_groups.json brings a warning, if the run has a scheduler" {
	mount_at mnt "$TRAINER"
	jq '.[0].eps = 0.5' mnt/param_groups.json >groups.json
	cp groups.json mnt/param_groups.json
	silent cat mnt/problems.txt
	jq '.[0].lr = 0.5' groups.json >mnt/param_groups.json
	problems_say 'one step.*--lr-scale'
	exits 0 ckptfs convert "$TRAINER" out --to trainer
	says --lr-scale
	mkdir plain
	mount_at plain ckpt
	jq '.[0].lr = 0.5' plain/param_groups.json >groups.json
	cp groups.json plain/param_groups.json
	silent cat plain/problems.txt
}

@test "a new key is called new, with the key that it may stand for, and status shows a piped value" {
	exits 0 ckptfs edit "$TRAINER" --set config.json/rms_norm_epz=<(echo 0.5) --set config.json/rope_theta=<(echo 7)
	says 'rms_norm_epz.*added as 0.5' 'did you mean rms_norm_eps' 'did you mean rope_parameters/rope_theta'
	exits 0 ckptfs edit "$TRAINER" --set config.json/rms_norm_eps=<(echo 0.25)
	says 'set to 0.25'
	never_says 'new key'
	exits 0 ckptfs status "$TRAINER"
	says 'config.json/rope_theta=7' 'config.json/rms_norm_eps=0.25'
}

@test "an edited file that an export can only copy is left out if it was dropped, and refused otherwise" {
	ckptfs edit "$TRAINER" --drop extra/rng_state
	ckptfs convert "$TRAINER" out --to trainer
	[ ! -e out/rng_state.pth ]
	ckptfs revert "$TRAINER"
	ckptfs edit "$TRAINER" --drop extra/rng_state/cpu
	refused ckptfs convert "$TRAINER" other --to trainer
	says rng_state --like
}

@test "a command's edits are stored all or not at all, and --dry-run stores none" {
	refused ckptfs edit ckpt --drop-layer 0 --resize gate.weight:0=5 --drop gate.wieght
	says 'nearest is gate.weight' 'none of the edits'
	exits 0 ckptfs edit ckpt --drop-layer 0 --rename layers.0.:block. --resize block.w1.bias:0=12 --dry-run
	says 'model/layers.0.w1.bias.*dropped' 'block.w1.bias.*\[10\] to \[12\]'
	shown=$(grep -v ^ckptfs: <<<"$output")
	[ ! -e "$XDG_DATA_HOME/ckptfs" ]
	forge 'npy("big.npy", T([1 << 18]))'
	refused with_file_limit 200 ckptfs edit ckpt --drop-layer 0 --set model/big=big.npy
	ckptfs diff ckpt "$FSDP/ckpt"
	equal "$(ckptfs edit ckpt --drop-layer 0 --rename layers.0.:block. --resize block.w1.bias:0=12)" "$shown"
}

@test "a malformed or impossible edit is refused with its cause" {
	while IFS='|' read -r option argument cause; do
		refused ckptfs edit ckpt "$option" "$argument"
		says "$cause"
	done <<'CASES'
--resize|gate.weight|NAME:AXIS=N
--resize|gate.weight:0=0|from 1 up
--resize|gate.weight:2=5|no axis 2
--resize|gate.weight:0=999999999999999999|limit
--drop-layer|2|from 0 to 1
--drop-layer|-1|its number
--copy-layer|0:3|no place 3
--copy-layer|0|N:M
--rename|norm.bias:norm.weight|two parameters
--rename|nothing:x|no name starts
--rename|freqs:|no name for a parameter
--tie|a|NAME=NAME
--reset-state|nothing*|matches nothing
--set|model/x=absent.npy|absent.npy
--set|gate.weight=notes.txt|\.npy
--lr-scale|0|above 0
--lr-scale|nan|above 0
CASES
	refused ckptfs edit ckpt
	refused ckptfs edit "$FIXTURES/torch-positional-state/ckpt" --no-infer --drop 'model/*'
	says --names
	exits 0 ckptfs status ckpt
	says 'as it was saved'
}

@test "edits show at once in a live mount and its views, and an open file keeps its value" {
	mount_at mnt ckpt
	cat mnt/model/{layers.0.w1.bias,gate.weight,layers.1.w1.bias}.bin 'mnt/views/dim0=2/rank1/model/gate.weight.bin' >/dev/null
	cp mnt/model/layers.0.w1.bias.bin first
	cp mnt/model/layers.1.w1.bias.bin second
	exec 5<mnt/model/layers.0.w1.bias.bin
	ckptfs edit ckpt --drop-layer 0 --resize gate.weight:0=8
	cmp mnt/model/layers.0.w1.bias.bin second
	[ ! -e mnt/model/layers.1.w1.bias.bin ]
	equal "$(stat -c %s 'mnt/views/dim0=2/rank1/model/gate.weight.bin')" $((4 * 6 * 4))
	cmp mnt/views/saved/model/layers.0.w1.bias.bin first
	cmp - first <&5
	exec 5<&-
	equal "$(xattr xxh128 mnt/model/gate.weight.bin)" "$(xxh128sum <mnt/model/gate.weight.bin | cut -d' ' -f1)"
	ckptfs diff ckpt mnt/export/dcp
	ckptfs revert ckpt
	matches mnt "$FSDP/expected.tsv"
}

@test "writes and priming come before or after edits, and are undone in their turn" {
	copy_case "$UNPRIMED" run
	mount_at mnt run --allow-overwrite
	forge 'raw("five.bin", T([5, 6], [3] * 30)); raw("seven.bin", T([7, 6], [4] * 42)); raw("norm.bin", T([6], [9] * 6))'
	cp five.bin mnt/optim/aux_head.weight/exp_avg_sq.bin
	cp norm.bin mnt/model/norm.weight.bin
	jq '.[0].eps = 0.5' mnt/param_groups.json >groups.json
	cp groups.json mnt/param_groups.json
	ckptfs edit run --resize 'aux_head.*:0=7' --rename aux_head.:head.
	equal "$(distinct mnt/optim/head.weight/exp_avg_sq.bin) $(distinct mnt/model/norm.weight.bin)" "3 9"
	json_has mnt/param_groups.json '.[0].eps == 0.5'
	ckptfs prime run optim/head.bias
	cp seven.bin mnt/optim/head.weight/exp_avg.bin
	equal "$(stat -c %s mnt/optim/head.bias/exp_avg.bin) $(distinct mnt/optim/head.weight/exp_avg.bin)" "28 4"
	ckptfs cat run optim/head.weight/exp_avg.bin | cmp - seven.bin
	[[ $(changes run) == *"written optim/aux_head.weight/exp_avg_sq,written model/norm.weight,written param_groups.json,edit resize aux_head.*:0=7,edit rename aux_head.:head.,primed optim/head.bias/step,"* ]]

	ckptfs revert run model/norm.weight # The edit does not rest on it.
	same model/norm.weight model/norm.weight run
	refused ckptfs revert run model/head.weight
	says 'revert --last'
	fails rm mnt/optim/head.weight/exp_avg_sq.npy
	refused ckptfs revert --last run
	says 'optim/head\..* after the last edit'
	ckptfs revert run 'optim/head.*'
	equal "$(distinct mnt/optim/head.weight/exp_avg.bin)" 0
	cp norm.bin mnt/model/norm.bias.bin
	ckptfs revert --last run
	cmp mnt/optim/aux_head.weight/exp_avg_sq.bin five.bin
	cmp mnt/model/norm.bias.bin norm.bin
	json_has mnt/param_groups.json '.[0].eps == 0.5'
	equal "$(find "$XDG_DATA_HOME" -name '*.bin' | wc -l)" 2
	rm mnt/optim/aux_head.weight/exp_avg_sq.npy
	refused ckptfs revert --last run
	says 'no edit'
}

@test "an optimizer that priming has made keeps its order through an edit" {
	ckptfs prime "$LLAMA/ckpt" --all --optimizer adamw --set lr=0.1
	before=$(members "$LLAMA/ckpt")
	ckptfs edit "$LLAMA/ckpt" --resize model.norm.weight:0=99 --lr-scale 2
	equal "$(members "$LLAMA/ckpt")" "$before"
	equal "$(ckptfs ls "$LLAMA/ckpt" | row optim/model.norm.weight/exp_avg shape)" "[99]"
}

@test "status gives each change its time, and works when the overlay no longer fits" {
	start=$(date -u +%FT%TZ)
	mount_at mnt ckpt
	jq . mnt/param_groups.json >groups.json
	cp groups.json mnt/param_groups.json
	ckptfs unmount mnt
	ckptfs edit ckpt --drop freqs
	overwrite ckpt/.metadata 40 xx
	refused ckptfs ls ckpt
	equal "$(changes)" "written param_groups.json,edit drop freqs"
	ckptfs status --json ckpt >status.json
	json_has status.json "all(.time >= \"$start\" and .time <= \"$(date -u +%FT%TZ)\")"
	equal "$(ckptfs revert ckpt)" "dropped 2 changes"
}

@test "edits that run side by side all count" {
	for _ in 1 2 3 4; do
		ckptfs edit ckpt --copy-layer 0:0 >/dev/null 2>&1 &
	done
	wait
	equal "$(ckptfs ls ckpt 'model/layers.*.w1.bias' | columns dtype | xargs)" "float32 float32 float32 float32 float32 bfloat16"
}

migrates() {
	local place
	copy_case "$FIXTURES/$(cat "$1/fixture")"
	place=$(ckptfs info --json ckpt | jq -r .overlay)
	mkdir -p "$(dirname "$place")"
	cp -r "$1/overlay" "$place"
	ckptfs sum ckpt >before
	ckptfs cat ckpt param_groups.json >groups.json
	ckptfs status ckpt
	cmp "$1/overlay/overlay.sqlite" "$place/overlay.sqlite"
	ckptfs edit ckpt --rename :outer. --rename outer.: --lr-scale 2 --lr-scale 0.5
	equal "$(version)" 2
	ckptfs sum ckpt | diff - before
	ckptfs cat ckpt param_groups.json | diff - groups.json
	ckptfs revert --last ckpt
	equal "$(version)" 1
	mount_at mnt ckpt
	has_values mnt "$1/expected.tsv"
}

@test "an overlay of version 1 stays so until its first edit, and is so again after its last" {
	for_each migrates "$ROOT"/tests/overlays/v1-*
}

@test "a damaged record of an edit is refused, and revert is the way out" {
	ckptfs edit ckpt --resize gate.weight:0=5
	database=$(ckptfs info --json ckpt | jq -r .overlay)/overlay.sqlite
	cp "$database" sound
	for damage in "steps = 'x'" "tensors = '[]'" "steps = replace(steps, 'gate', 'gone')" \
		"steps = replace(steps, '\"count\":3', '\"count\":4')" "steps = replace(steps, '\"axis\":0', '\"axis\":7')"; do
		cp sound "$database"
		sqlite3 "$database" "UPDATE edits SET $damage"
		refused ckptfs ls ckpt
		says 'resize gate.weight.*does not fit'
	done
	ckptfs revert ckpt
	ckptfs diff ckpt "$FSDP/ckpt"
}

# Every fixture, whatever its format: two edits that cancel give it back, and its exports can be read.
comes_back() {
	local name
	ckptfs sum "$1/ckpt" >before
	name=$(awk -F'\t' '$1 ~ /^model\// && $2 ~ /float(16|32)$/ && $3 ~ /,/ { print $1 ":0=", substr($3, 2) + 0; exit }' "$1/expected.tsv")
	ckptfs edit "$1/ckpt" --resize "${name% *}$((${name#* } + 3))" --rename :outer. >/dev/null
	ckptfs export --inexact "$1/ckpt" export/dcp dcp
	ckptfs diff "$1/ckpt" dcp model 'optim/*'
	ckptfs edit "$1/ckpt" --rename outer.: --resize "${name/ /}" >/dev/null
	ckptfs sum "$1/ckpt" | diff - before
}

@test "edits that cancel give back checkpoints of every kind" {
	for_each comes_back "$FIXTURES"/{dcp-{accelerate,titan-style,fsdp2-tp,zstd},deepspeed-{zero3-subgroups,moe-zero2},titan-real,torchrec-adam,torch-{tied-decay-groups,muon-adamw,param-names}}
}
