#!/usr/bin/env bats
# arch= and mapping files. The tables in tests/architectures come from the live models, and transformers has given
# those models' logits from the weights of each expected-hf.tsv.

load helpers

CASES=$ROOT/tests/architectures
TITAN=$CASES/titan-llama3
MEGATRON=$CASES/megatron-dp-reshardable-te

# The folder of a case's one checkpoint.
checkpoint_of() {
	compgen -G "$1/ckpt/iter_*" || echo "$1/ckpt"
}

assets_of() {
	ASSETS=()
	[[ ! -d $1/hf ]] || ASSETS=(--hf-assets "$1/hf")
}

# shows TABLE ARGUMENT...: `ckptfs ls` gives just the table's weights and states, but for a step that it has no row for.
shows() {
	ckptfs ls "${@:2}" | columns path dtype shape | grep -E '^(model|optim)/' | grep -v '/step ' | sort >shown
	cut -f1-3 "$1" | tr '\t' ' ' | grep -v '/step ' | sort | diff - shown
}

# config_with CASE FILTER: makes ./assets with the case's config.json, changed by jq.
config_with() {
	mkdir -p assets
	jq "$2" "$1/hf/config.json" >assets/config.json
}

views_as_expected() {
	local table arch
	assets_of "$1"
	mount_at mnt "$(checkpoint_of "$1")" "${ASSETS[@]}"
	for table in "$1"/expected-*.tsv; do
		arch=${table##*/expected-}
		arch=${arch%.tsv}
		has_values "mnt/views/arch=$arch" "$table"
		shows "$table" "$(checkpoint_of "$1")" --as "arch=$arch" "${ASSETS[@]}"
	done
}

@test "arch=hf and arch=layers give the live weights, masters and states" {
	for_each views_as_expected "$CASES"/*
}

@test "from Megatron's arguments alone, convert writes the weights and a config.json that agrees with the model's" {
	publishes() {
		ckptfs convert "$1/ckpt" out --to hf --dtype bfloat16 2>notes
		grep -q 'drops the padding of embedding.word_embeddings.weight' notes
		grep '^model/' "$1/expected-hf.tsv" >weights.tsv
		shows weights.tsv out
		mount_at mnt out
		has_values mnt weights.tsv
		jq -e --slurpfile ours out/config.json 'to_entries | all(.value == $ours[0][.key])' "$1/hf/config.json"
	}
	for_each publishes "$CASES"/megatron-{moe-*,legacy,dp-reshardable-te}
}

@test "there and back gives the same bytes, in the form of each release" {
	comes_back() {
		ckptfs export "$1/ckpt" views/arch=hf/export/state.pt hf.pt --hf-assets "$1/hf"
		mount_at mnt hf.pt --hf-assets "$1/hf" --like "$1/ckpt"
		grep -E '^(model|optim)/' "$1/expected.tsv" >own.tsv
		has_values mnt/views/arch=torchtitan own.tsv
		shows own.tsv hf.pt --as arch=torchtitan --hf-assets "$1/hf" --like "$1/ckpt"
	}
	for_each comes_back "$CASES"/titan-*
}

@test "back to Megatron, only the padding differs, and that is zeros" {
	source=$(checkpoint_of "$CASES/megatron-moe-dp-reshardable")
	ckptfs export "$source" views/arch=hf/export/state.pt hf.pt
	mount_at mnt hf.pt --like "$source"
	mount_at own "$source"
	compared=0
	while read -r path; do
		if [[ $path == *word_embeddings* && $path != */step ]]; then
			rows=$(($(stat -c %s "own/$path.bin") * 14 / 16))
			cmp -n "$rows" "own/$path.bin" "mnt/views/arch=megatron/$path.bin"
			equal "$(tail -c +$((rows + 1)) "mnt/views/arch=megatron/$path.bin" | od -An -v -w1 -tu1 | sort -u | xargs)" 0
		else
			cmp "own/$path.bin" "mnt/views/arch=megatron/$path.bin"
		fi
		compared=$((compared + 1))
	done < <(columns path <own/index.tsv | grep -E '^(model|optim)/')
	((compared > 40))
}

@test "diff --as arch=hf proves a conversion, and finds one with the wrong order of RoPE" {
	ckptfs convert "$TITAN/ckpt" right --to hf --hf-assets "$TITAN/hf"
	exits 0 ckptfs diff --as arch=hf --hf-assets "$TITAN/hf" "$TITAN/ckpt" right 'model/*'
	cat >unturned.map <<-'MAP'
		arch torchtitan
		prefix layers.{layer} = model.layers.{layer}
		.attention.qkv_linear.wqkv.weight [(groups queries+1+1 head) ...] =
		    .self_attn.q_proj.weight, .self_attn.k_proj.weight, .self_attn.v_proj.weight
		include torchtitan
	MAP
	ckptfs convert "$TITAN/ckpt" wrong --to hf --hf-assets "$TITAN/hf" --map unturned.map
	exits 1 ckptfs diff --as arch=hf --hf-assets "$TITAN/hf" "$TITAN/ckpt" wrong 'model/*'
	equal "$(columns status path <<<"$output" | sed -n 's/^changed .*self_attn.//p' | xargs)" 'k_proj.weight q_proj.weight'
}

@test "terms before arch= see the stored names, and those after it the new ones" {
	exits 0 ckptfs ls "$TITAN/ckpt" --hf-assets "$TITAN/hf" --as 'skip=*w13*,arch=hf,only=model/*mlp*,rename=model.:'
	equal "$(columns path <<<"$output")" model/layers.0.mlp.down_proj.weight
	mount_at mnt "$TITAN/ckpt" --hf-assets "$TITAN/hf"
	equal "$(row model/model.layers.0.self_attn.o_proj.weight shape <'mnt/views/arch=hf,tp=2,split=*o_proj*:1/rank1/index.tsv')" '[24,12]'
	fails cp "$TITAN/ABOUT" mnt/views/arch=hf/model/model.norm.weight.bin
	says 'read-only'
	equal "$(jq -r .torch_dtype mnt/views/dtype=bfloat16,arch=hf/export/hf/config.json)" bfloat16
}

@test "what was primed or written is mapped too" {
	mount_at mnt "$TITAN/ckpt" --hf-assets "$TITAN/hf" --allow-overwrite
	head -c $((2 * 10 * 24 * 4)) /dev/zero >mnt/optim/layers.0.feed_forward.w13.weight/exp_avg.bin
	equal "$(distinct mnt/views/arch=hf/optim/model.layers.0.mlp.up_proj.weight/exp_avg.bin)" 0
}

@test "a tensor without a rule, an option without one, and another model's config are each named" {
	refused ckptfs ls "$TITAN/ckpt" --as arch=hf
	says 'does not record' --hf-assets
	refused ckptfs ls "$TITAN/ckpt" --as rename=norm:final,arch=hf --hf-assets "$TITAN/hf"
	says 'no rule of torchtitan.map covers final.weight'
	refused ckptfs convert "$CASES/megatron-dp-reshardable-gpt/ckpt" out --to hf
	says 'swiglu = false' 'megatron.map:[0-9]+'
	refused ckptfs ls "$FSDP/ckpt" --as arch=jax
	says "no architecture is called 'jax'" torchtitan
	while IFS='|' read -r case change message; do
		config_with "$CASES/$case" "$change"
		refused ckptfs convert "$CASES/$case/ckpt" out --to hf --hf-assets assets
		says "$message"
	done <<-'ROWS'
		titan-llama3|.num_key_value_heads = 4|wqkv.weight: the shape \[48,24\] does not fit
		titan-llama3|.model_type = "qwen3"|nothing that gives model.layers.0.self_attn.q_norm.weight
		titan-llama3|.model_type = "gemma"|model_type 'gemma'
		titan-llama3|.tie_word_embeddings = true|but the two differ
		titan-llama3|.num_hidden_layers = 2|num_hidden_layers 2
		titan-llama3|.hidden_act = "gelu"|hidden_act = "gelu"
		titan-qwen3|.model_type = "llama"|covers layers.0.attention.[qk]_norm.weight
		megatron-legacy|.num_attention_heads = 4|4 for num_attention_heads.*give 8
		megatron-legacy|.rope_theta = 10000|rope_theta.*--inexact
		megatron-legacy|.tie_word_embeddings = true|tie_word_embeddings
		megatron-legacy|.vocab_size = 25|\[24,16\] does not fit
	ROWS
	[ ! -e out ]
	config_with "$CASES/megatron-legacy" '.rope_theta = 10000'
	exits 0 ckptfs convert "$CASES/megatron-legacy/ckpt" out --to hf --hf-assets assets --inexact
	says 'inexact.*rope_theta'
}

@test "export/hf refuses names that the config's model would not load" {
	refused ckptfs export "$TITAN/ckpt" export/hf out --hf-assets "$TITAN/hf"
	says 'names of torchtitan' arch=hf
	refused ckptfs export "$(checkpoint_of "$MEGATRON")" export/hf out
	says 'names of megatron'
	refused ckptfs export "$LLAMA/ckpt" views/rename=model.layers.0.mlp.up:model.layers.0.mlp.upper/export/hf out
	says 'has no parameter model.layers.0.mlp.upper_proj.weight'
	exits 0 ckptfs export "$(checkpoint_of "$MEGATRON")" views/arch=hf/export/hf out
	json_has out/config.json '.model_type == "qwen3" and .tie_word_embeddings'
}

@test "--to hf refuses a config that would pass over norms, or start the output layer afresh" {
	ckptfs convert "$MEGATRON/ckpt" tied --to hf
	mkdir assets
	jq '.model_type = "llama"' tied/config.json >assets/config.json
	refused ckptfs convert tied/model.safetensors out --to hf --hf-assets assets
	says 'llama model, which has no parameter .*_norm.weight'
	jq '.tie_word_embeddings = false' tied/config.json >assets/config.json
	refused ckptfs convert tied/model.safetensors out --to hf --hf-assets assets
	says 'no lm_head.weight'
	refused ckptfs export tied views/rename=model.norm:model.nrom/export/hf out
	says 'has no parameter model.nrom.weight'
}

@test "diff --as arch=hf takes the config from the side that has one" {
	ckptfs convert "$TITAN/ckpt" hf --to hf --hf-assets "$TITAN/hf"
	exits 0 ckptfs diff --as arch=hf "$TITAN/ckpt" hf 'model/*'
	exits 0 ckptfs diff --as arch=hf hf "$TITAN/ckpt" 'model/*'
	refused ckptfs diff --as arch=hf "$TITAN/ckpt" "$TITAN/ckpt"
	says --hf-assets
}

@test "the manual's mapping of a new model works in both directions, however its file was saved" {
	awk '$0 == "```" { inside = 0 } inside { print } $0 == "```text" { inside = ++blocks == 1 }' \
		"$ROOT/docs/mappings.md" >plain.map
	{ printf '\xef\xbb\xbf' && sed 's/$/ \r/' plain.map; } >windows.map
	iconv -t UTF-16 plain.map >wide.map
	mkdir assets
	echo '{"model_type": "llama", "num_attention_heads": 2, "vocab_size": 3}' >assets/config.json
	forge 'safetensors("own.safetensors", {
		"embed": T([4, 2]), "final_norm": T([2]), "head": T([2, 4]),
		"blocks.attn_norm": T([1, 2]), "blocks.mlp_norm": T([1, 2]), "blocks.qkv": T([1, 6, 2]),
		"blocks.out": T([1, 2, 2]), "blocks.gate_up": T([1, 4, 2]), "blocks.down": T([1, 2, 2])})'
	for map in plain windows wide; do
		mount_at "$map" own.safetensors --map "$map.map" --hf-assets assets
		equal "$(floats "$map/views/arch=hf/model/lm_head.weight.bin")" '0 4 1 5 2 6'
		equal "$(floats "$map/views/arch=hf/model/model.layers.0.self_attn.k_proj.weight.bin")" '2 3 8 9'
	done
	ckptfs convert own.safetensors hf --to hf --map plain.map --hf-assets assets
	mount_at back hf --map plain.map --like own.safetensors
	equal "$(floats back/views/arch=minigpt/model/head.bin)" '0 1 2 0 4 5 6 0'
	cmp back/views/arch=minigpt/model/blocks.qkv.bin plain/model/blocks.qkv.bin
}

@test "an error in a mapping names its line" {
	while IFS='~' read -r line message; do
		printf 'arch mine\r\n\r\n# A comment.\r\na = b\r\n%b\r\n' "$line" >bad.map
		refused ckptfs ls "$TITAN/ckpt" --map bad.map
		says "bad.map:5: .*$message"
	done <<-'ROWS'
		stakced x.{n} as x~nearest is .stacked
		x y~expected '='
		x = y,\n  z~needs a pattern with a sum of 2
		x [a+a b+b] = y, z~only one sum
		x [a b] = y [a c]~has .c.
		x [a b] = y [a]~lacks .b.
		x [(a b] = y~expected a length
		x [a b = y~expected a length
		x [a 0] = y~from 1 up
		x.{n} = y.{m}~same placeholders
		x.{n = y~placeholders
		x.{a|b} = y.{a|b|c}~same number of choices
		.x = y~no .prefix
		size a = b /~expected a value
		include maxwell~no built-in mapping.*megatron
		stacked x as y~one placeholder
		family~model_type
	ROWS
	echo 'a = b' >bad.map
	refused ckptfs ls "$TITAN/ckpt" --map bad.map
	says 'bad.map: needs a line such as .arch'
}

@test "hf-fused holds each layer's experts in one tensor, with their states" {
	case=$CASES/titan-qwen3-moe
	mount_at mnt "$case/ckpt" --hf-assets "$case/hf"
	for path in model/NAME optim/NAME/exp_avg_sq; do
		cmp "mnt/${path/NAME/layers.0.feed_forward.routed_experts.w13.weight}.bin" \
			"mnt/views/arch=hf-fused/${path/NAME/model.layers.0.mlp.experts.gate_up_proj}.bin"
	done
	ckptfs export "$case/ckpt" views/arch=hf-fused/export/state.pt fused.pt --hf-assets "$case/hf"
	mount_at fused fused.pt --hf-assets "$case/hf"
	has_values fused/views/arch=hf "$case/expected-hf.tsv"
}
