#!/usr/bin/env bats
# ckptfs convert. That the real trainers resume from its output is tested in tests/interop/convert.

load helpers

TRAINER=$FIXTURES/safetensors-hf-trainer
COLOSSAL=$FIXTURES/colossalai-zero2-bf16

# pair SOURCE TEMPLATE: Python statements that change `s` and `t`, which are then saved as ./src and ./like.pt.
# The template has other values, another rate and another step.
pair() {
	forge "
def run(start, step, lr):
    model = {name: T([2, 2], start=start + 10 * i) for i, name in enumerate(['a.weight', 'b.weight'])}
    states = {name: {**adam(model[name], start + 100 + 10 * i), 'step': T([], [step])} for i, name in enumerate(model)}
    groups = [adamw_group([name], lr=lr * (i + 1), initial_lr=lr * 10 * (i + 1)) for i, name in enumerate(model)]
    scheduler = {'last_epoch': step, 'gamma': lr, 'base_lrs': [group['initial_lr'] for group in groups]}
    return {'model': model, 'optim': {'state': states, 'param_groups': groups}, 'scheduler': scheduler, 'step': step}
s, t = run(0, 7, 0.5), run(1000, 1, 0.125)
${1:-}
${2:-}
dcp('src', s)
torch_save('like.pt', t)"
}

value() {
	ckptfs cat "$1" "$2.bin" | floats
}

extra() {
	ckptfs cat "$1" "extra/$2.json" | jq -c "${3:-.}"
}

# like_itself CASE: whatever is not refused has the values of the live training objects.
like_itself() {
	local refusals='*/@(*universal*|*nemo-tar|*optimizer-object|*of-numpy|*torchscript|*torchsnapshot|*-aggregated|*missing-iter|xla-manager|*model-space)'
	[[ ! -e $1/param-names.txt ]] || return 0
	# shellcheck disable=SC2053 # It is a pattern.
	if [[ $1 == $refusals ]]; then
		refused ckptfs convert "$1/ckpt" out --like "$1/ckpt"
		[[ ! -e out ]]
		return
	fi
	ckptfs convert "$1/ckpt" out --like "$1/ckpt"
	# For Megatron-LM it is a save folder, which has whole tensors whatever the template's layout.
	if [[ -e out/latest_checkpointed_iteration.txt ]]; then
		# That format has Transformer Engine's names for the norms, whichever layers the job has.
		local layer spec=arch=layers
		for layer in decoder.layers.{0,1}; do
			spec+=,rename=$layer.input_layernorm.:$layer.self_attention.linear_qkv.layer_norm_
			spec+=,rename=$layer.pre_mlp_layernorm.:$layer.mlp.linear_fc1.layer_norm_
		done
		exits 0 ckptfs diff --as "$spec" "$1/ckpt" out model optim
		return
	fi
	mount_at mnt out
	has_values mnt <(grep -v ^extra/ "$1/expected.tsv")
	exits 0 ckptfs check out
}

@test "every fixture converts to its own layout, or is refused" {
	for_each like_itself "$FIXTURES"/*
}

# in_layout CASE: the masters and moments are ColossalAI's, in files named as the template's.
in_layout() {
	ckptfs convert "$COLOSSAL/ckpt" out --like "$FIXTURES/$1/ckpt"
	mount_at mnt out
	has_values mnt <(grep '^optim/.*exp_avg' "$COLOSSAL/expected.tsv")
	cmp mnt/optim/head.bias/fp32.bin <(ckptfs cat "$COLOSSAL/ckpt" views/dtype=float32/model/head.bias.bin)
	equal "$(cd out && find . -type f -printf '%f\n' | sort)" "$(cd "$FIXTURES/$1/ckpt" && find . -type f -printf '%f\n' | sort)"
	[[ -d out/$(<out/latest) ]]
}

@test "ZeRO's layouts get the source's values, even from a template without states" {
	for_each in_layout deepspeed-{zero1-bf16,zero3-subgroups,bf16-optimizer,missing-bf16-optimizer}
}

@test "groups are matched by their members, and the scheduler's lists follow them" {
	pair '' 't["optim"]["param_groups"].reverse(); t["scheduler"]["base_lrs"].reverse(); t["model"] = dict(reversed(t["model"].items()))'
	exits 0 ckptfs convert src out.pt --like like.pt
	says 'wrote 1 file .* at step 7' 'resume with: .*"out.pt"'
	never_says 'does not carry|from the template'
	[[ -f out.pt ]]
	equal "$(value out.pt model/a.weight) / $(value out.pt optim/b.weight/exp_avg)" "0 1 2 3 / 110 111 112 113"
	equal "$(ckptfs cat out.pt param_groups.json | jq -c 'map([.params[0], .lr])')" '[["b.weight",1],["a.weight",0.5]]'
	equal "$(extra out.pt scheduler) $(extra out.pt step)" '{"last_epoch":7,"gamma":0.5,"base_lrs":[10,5]} 7'
}

# differs 'CHANGE TO THE TEMPLATE|ROW'
differs() {
	pair '' "${1%|*}"
	local option
	for option in --dry-run --inexact; do
		refused ckptfs convert "$option" src out --like like.pt
		says $'^difference\tname\tsource\ttemplate' "^${1#*|}"
	done
	[[ ! -e out ]]
}

@test "a difference in names, shapes, ties, groups or optimizer gives a table, and nothing is written" {
	for_each differs \
		$'t["model"]["c.weight"] = T([3])|name\tc.weight\tabsent\t.3.' \
		$'t["model"]["ref.weight"] = T([2, 2], start=1000)|name\tref.weight\tabsent' \
		$'t["model"]["a.weight"] = T([4]); t["optim"]["state"] = {}|shape\tmodel/a.weight\t.2,2.\t.4.' \
		$'t["optim"]["param_groups"] = [adamw_group(t["model"])]|group\tb.weight' \
		$'t["optim"]["param_groups"].pop(); del t["optim"]["state"]["b.weight"]|group\tb.weight\t.*not trained' \
		$'t["model"]["b.weight"] = t["model"]["a.weight"]|tie\tb.weight' \
		$'t["optim"]["state"]["a.weight"]["max_exp_avg_sq"] = T([2, 2])|optimizer\tstates' \
		$'t["optim"]["state"] = {}; [g.update(dampening=0, nesterov=False) or g.pop("betas") for g in t["optim"]["param_groups"]]|optimizer\tkind\tadam\tsgd'
}

# is_inexact 'CHANGE|MESSAGE'
is_inexact() {
	pair "${1%|*}"
	refused ckptfs convert src out --like like.pt
	says "${1#*|}" --inexact
	[[ ! -e out ]]
	exits 0 ckptfs convert --inexact src out --like like.pt
	says "is inexact: .*${1#*|}"
	equal "$(extra out step)" 7
}

@test "what would load and then train differently needs --inexact" {
	for_each is_inexact \
		'del s["scheduler"]|no scheduler' \
		'del t["scheduler"]|template has no scheduler' \
		't["scheduler"]["T_max"] = 5|different schedulers' \
		't["ema"] = {"shadow": T([2, 2], start=50)}|nothing for ema' \
		's["optim"]["state"]["a.weight"]["fp32"] = T([2, 2], start=9)|optim/a.weight/fp32'
}

@test "masters become the weights, and do not ride along" {
	pair 'for name, state in s["optim"]["state"].items(): state["fp32"] = T([2, 2], [1 + 2**-23] * 4); s["model"][name] = T([2, 2], [1] * 4)'
	ckptfs convert src out.pt --like like.pt
	ckptfs convert src dcp --to dcp
	local out
	for out in out.pt dcp; do
		equal "$(value "$out" model/a.weight)" "1.0000001 1.0000001 1.0000001 1.0000001"
		equal "$(ckptfs ls "$out" | grep -c /fp32 || true)" 0
	done
}

@test "missing state is primed, and no overlay is made for it" {
	pair 'del s["optim"]["state"]["b.weight"]'
	exits 0 ckptfs convert src out.pt --like like.pt
	says "fresh optimizer's state to 1 parameter.*b.weight"
	equal "$(value out.pt optim/b.weight/exp_avg) / $(value out.pt optim/b.weight/step)" "0 0 0 0 / 0"
	equal "$(ckptfs cat src info.json | jq .overlay_changes)" 0
}

@test "a prefix, ids and a tie that is stored twice are all matched" {
	pair 's["model"]["lm_head.weight"] = s["model"]["a.weight"]' '
t["model"] = {"net." + name: tensor for name, tensor in t["model"].items()}
t["optim"] = {"state": {}, "param_groups": [adamw_group([0], initial_lr=1.0), adamw_group([1], initial_lr=1.0, weight_decay=0.5)]}
s["optim"]["param_groups"][1]["weight_decay"] = 0.5'
	exits 0 ckptfs convert src out.pt --like like.pt
	says 'NAME as net.NAME'
	printf 'net.a.weight\nnet.b.weight\n' >names
	equal "$(ckptfs cat --names names out.pt optim/net.b.weight/exp_avg.bin | floats)" "110 111 112 113"
}

@test "what only the new job has is kept and listed, and what only the old one has is named" {
	pair 's.update(loader={"rank_0": 70}, world_size=1, rng=T([2], dtype="int64"))' 't.update(loader={"rank_0": 1, "rank_1": 2}, world_size=2)'
	exits 0 ckptfs convert src out.pt --like like.pt
	says 'takes from the template.*: loader.rank_1$' 'does not carry.*random number generators'
	equal "$(extra out.pt loader) $(extra out.pt world_size)" '{"rank_0":70,"rank_1":2} 2'
}

@test "export/resume is the same folder, and is absent with its reason where convert refuses" {
	ckptfs convert "$COLOSSAL/ckpt" out --like "$FIXTURES/deepspeed-zero3-subgroups/ckpt"
	mount_at mnt "$COLOSSAL/ckpt" --like "$FIXTURES/deepspeed-zero3-subgroups/ckpt"
	diff -r out mnt/export/resume/
	mount_at other "$COLOSSAL/ckpt" --like "$FSDP/ckpt"
	[[ ! -e other/export/resume && -e other/export/dcp ]]
	exits 0 cat other/problems.txt
	says 'export/resume: is absent: .*differ'
}

@test "--part writes the same folder, which appears with the last share" {
	local like=(--like "$FIXTURES/deepspeed-zero1-bf16/ckpt")
	ckptfs convert "$COLOSSAL/ckpt" whole "${like[@]}"
	ckptfs convert "$COLOSSAL/ckpt" out "${like[@]}" --part 1/2
	[[ ! -e out ]]
	ckptfs convert "$COLOSSAL/ckpt" out "${like[@]}" --part 0/2
	diff -r whole out
}

@test "--dry-run writes nothing, and OUT is never in the source or over anything" {
	pair
	exits 0 ckptfs convert --dry-run src out --like like.pt
	says 'would write'
	[[ ! -e out ]]
	refused ckptfs convert src src/out --like like.pt
	refused ckptfs convert src like.pt --like like.pt
	refused ckptfs convert src out
	says 'either --like'
	refused ckptfs convert src out --to nemo
	says 'must be one of hf,'
	refused ckptfs convert src out --like like.pt --world-size 2
}

@test "--to hf has ties once and a true config, and refuses NaN" {
	forge 'dcp("src", {"model": {"model.embed_tokens.weight": T([2, 2]), "lm_head.weight": T([2, 2])}})'
	echo '{"dtype": "float16", "tie_word_embeddings": true}' >src/config.json
	ckptfs convert src out --to hf --dtype bfloat16
	equal "$(listing out) / $(ckptfs ls out | columns path dtype)" "config.json model.safetensors / model/model.embed_tokens.weight bfloat16"
	json_has out/config.json '.dtype == "bfloat16"'
	echo '{"dtype": "float16", "tie_word_embeddings": false}' >src/config.json
	ckptfs convert src untied --to hf
	equal "$(ckptfs ls untied | grep -c weight)" 2
	json_has untied/config.json '.dtype == "float32"'
	forge 'safetensors("bad/model.safetensors", {"w": T([2], [1, nan]), "big": T([1], [1e9])})'
	refused ckptfs convert bad none --to hf
	says 'model/w has NaN'
	refused ckptfs convert bad none --to hf --dtype float16 --as skip=model/w
	says 'model/big has Inf as float16'
	[[ ! -e none ]]
}

@test "--to trainer and trainer-fsdp have every part that the Trainer needs" {
	local target
	for target in trainer trainer-fsdp; do
		ckptfs convert "$TRAINER/ckpt" "$target" --to "$target" --world-size 3
		exits 0 ckptfs check --resumable "$target"
		exits 0 ckptfs diff "$TRAINER/ckpt" "$target" 'optim/*'
		cmp <(extra "$target" scheduler .last_epoch) <(extra "$TRAINER/ckpt" scheduler .last_epoch)
	done
}

@test "ranks that will find no generators are counted" {
	exits 0 ckptfs convert "$TRAINER/ckpt" one --to trainer --world-size 1
	never_says generators
	exits 0 ckptfs convert one three --to trainer --world-size 3
	says 'lacks the random number generators of 3 of the 3 ranks'
	mv one/rng_state{,_0}.pth
	cp one/rng_state_{0,1}.pth
	exits 0 ckptfs convert one more --to trainer --world-size 3
	says '1 of the 3 ranks'
	exits 0 ckptfs convert one fewer --to trainer --world-size 1
	says '1 of the 1 ranks'
	refused ckptfs convert one hf --to hf --world-size 2
}

@test "a template from before the first step gets the source's count of samples" {
	pair 's["global_steps"], s["global_samples"] = 7, 112' '
t["step"] = t["scheduler"]["last_epoch"] = t["consumed_samples"] = 0
for states in t["optim"]["state"].values():
    states["step"] = T([], [0])'
	exits 0 ckptfs convert src out.pt --like like.pt
	says 'works out.*consumed_samples'
	equal "$(extra out.pt consumed_samples)" 112
}

@test "export/dcp --like has keys for added ranks" {
	pair 's["loader"] = {"rank_0": 70}' '
t["loader"] = {"rank_0": 1, "rank_1": 2}
dcp("new", t)'
	exits 0 ckptfs export --like new src export/dcp out
	says 'added ranks need: loader.rank_1'
	equal "$(extra out loader/rank_0) $(extra out loader/rank_1) $(extra out scheduler/last_epoch)" "70 2 7"
}

@test "the step with which DCP makes a template's states is not counted" {
	forge "
def run(step, counted, moment):
    states = {'w': {'exp_avg': T([2], moment), 'exp_avg_sq': T([2], moment), 'step': T([], [counted])}}
    return {'model': {'w': T([2])}, 'optim': {'state': states, 'param_groups': [adamw_group(['w'])]}, 'step': step}
dcp('unstepped', run(0, 1, [0, 0]))
dcp('from-zero', run(0, 1, [3, 4]))
torch_save('src.pt', {key: value for key, value in run(7, 7, [1, 2]).items() if key != 'step'})"
	ckptfs convert src.pt a --like unstepped
	equal "$(extra a step)" 7
	ckptfs convert src.pt b --like from-zero
	equal "$(extra b step)" 6
}

@test "an optimizer's index that names no shard yet gets one" {
	pair
	mkdir like
	forge "
torch_save('like/pytorch_model.bin', {name: T([2, 2], start=50) for name in ['a.weight', 'b.weight']})
torch_save('like/pytorch_optim_group.bin', [adamw_group([0], weight_decay=0.1), adamw_group([1], weight_decay=0.0)])
torch_save('like/pytorch_optim-00001.bin', {})"
	echo '{"metadata": {"param_groups": "pytorch_optim_group.bin"}, "weight_map": {}}' >like/pytorch_optim.bin.index.json
	printf '%s\n' a.weight b.weight >like/ckptfs.names
	ckptfs convert src out --like like --inexact
	equal "$(jq -c '.weight_map | keys' out/pytorch_optim.bin.index.json)" '["0","1"]'
	cmp <(ckptfs cat --names like/ckptfs.names out optim/b.weight/exp_avg.bin) <(ckptfs cat src optim/b.weight/exp_avg.bin)
}

# carried 'CHANGE|KEY|JSON[|MESSAGE]'
carried() {
	local change key json message
	IFS='|' read -r change key json message <<<"$1"
	pair "$change"
	exits 0 ckptfs convert src out.pt --like like.pt
	[[ -z $message ]] || says "$message"
	equal "$(extra out.pt "$key")" "$json"
}

@test "a plain value is the source's as it was saved, and one that is not is named" {
	for_each carried \
		's["best"], t["best"] = 0.93, 0|best|0.93' \
		's["epoch"], t["epoch"] = 2.5, 0|epoch|2' \
		's["policy_version"], t["policy_version"] = 9, 1|policy_version|9' \
		't["warmup"] = {"steps": 500}|warmup|{"steps":500}|takes from the template.*warmup' \
		't["global_samples"] = 16|global_samples|112|works out.*global_samples' \
		's["step"] = 28; t["global_step"] = t.pop("step")|global_step|7|does not carry: step' \
		's["args"], t["args"] = {"start": 7}, {"start": 1}|args|{"start":1}|keeps the template.s .args.'
}

@test "an average of the weights is carried across DDP's prefix, and a grown tensor keeps its size" {
	pair 's.update(ema={"module.a.weight": T([2, 2], start=5)}, seen=T([3]))' 't.update(ema={"a.weight": T([2, 2], start=99)}, seen=T([1]))'
	ckptfs convert src out.pt --like like.pt
	equal "$(value out.pt extra/ema/a.weight) / $(value out.pt extra/seen)" "5 6 7 8 / 0 1 2"
}

@test "a second scheduler, coupled decay and a lost optimizer need --inexact" {
	for_each is_inexact \
		't["schedulers"] = [t["scheduler"], dict(t.pop("scheduler"))]|source has only one' \
		's["warm"] = s.pop("scheduler"); s["decay"] = {**s["warm"], "gamma": 2}|several schedulers' \
		'[g.update(decoupled_weight_decay=False, weight_decay=0.1) for g in s["optim"]["param_groups"]]; [g.pop("decoupled_weight_decay") for g in t["optim"]["param_groups"]]|adds its weight decay' \
		'del s["optim"]|scheduler but no optimizer'
}

@test "weights alone get a fresh optimizer, also in a DCP folder" {
	pair 's = {"model": s["model"]}' 'del t["scheduler"]; dcp("like", t)'
	exits 0 ckptfs convert src out --like like
	says afresh
	equal "$(value out optim/a.weight/exp_avg) / $(value out optim/a.weight/step) / $(extra out step)" "0 0 0 0 / 0 / 0"
}

@test "two optimizers with unnamed ids are not paired across their keys" {
	forge '
def optimizer(start): return {"state": {0: adam(T([2]), start)}, "param_groups": [adamw_group([0])]}
model = {name: T([2]) for name in "abc"}
torch_save("src.pt", {"model": model, "opt_g": optimizer(0), "opt_d": optimizer(5)})
torch_save("like.pt", {"model": model, "opt_d": optimizer(9), "opt_g": optimizer(9)})'
	refused ckptfs convert src.pt out --like like.pt
	says 'several optimizers'
}

@test "damage on either side is named, and OUT is not put in the template" {
	copy_case "$TRAINER" damaged
	refused ckptfs convert "$TRAINER/ckpt" damaged/out --like damaged
	says 'inside the template'
	halve damaged/trainer_state.json
	refused ckptfs convert "$TRAINER/ckpt" out --like damaged
	says 'template is not whole: trainer_state.json'
	refused ckptfs convert damaged out --like "$TRAINER/ckpt"
	says 'source is damaged: trainer_state.json'
	halve damaged/model.safetensors
	refused ckptfs convert damaged out --like "$TRAINER/ckpt"
	says model.safetensors
	never_says 'same model'
}

@test "a template's file needs no suffix" {
	pair
	mv like.pt like
	ckptfs convert src out --like like
	equal "$(value out model/a.weight)" "0 1 2 3"
}

@test "--to hf keeps what was trained beside an adapter, and refuses another model's config" {
	forge 'dcp("src", training({"base_model.model.q." + name: T([2]) for name in ("base_layer.weight", "base_layer.bias", "lora_A.default.weight")},
	stepped=["base_model.model.q.base_layer.bias", "base_model.model.q.lora_A.default.weight"]))'
	echo '{"peft_type": "LORA", "bias": "lora_only"}' >src/adapter_config.json
	ckptfs convert src out --to hf
	equal "$(ckptfs ls out | columns path | sed 's/.*q\.//' | xargs)" "base_layer.bias lora_A.weight"
	refused ckptfs convert "$FSDP/ckpt" other --to hf --hf-assets "$LLAMA/ckpt"
	says "describes a llama model, which has no parameter"
}
