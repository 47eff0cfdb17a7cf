#!/usr/bin/env bats
# The commands that the README and the recipes show do what they say.

load helpers

setup() {
	common_setup
	rmdir mnt # the examples make it
	mkdir bin
	ln -s "$CKPTFS" bin/ckptfs
	PATH=$PWD/bin:$PATH
}

# blocks LANGUAGE FILE: the lines of its fenced blocks of that language.
blocks() {
	awk -v open='```'"$1" '$0 == "```" { inside = 0 } inside { print } $0 == open { inside = 1 }' "$2"
}

@test "the README's transcript is what its commands print" {
	ln -s "$ROOT/tests" tests
	blocks console "$ROOT/README.md" >expected
	sed -n 's/^\$ //p' expected | while read -r command; do
		echo "\$ $command"
		LC_ALL=C bash -c "$command" 2>&1
	done >actual
	[ "$(wc -l <expected)" -gt 10 ]
	diff expected actual
}

@test "the shell commands of the recipes and the SQL example run" {
	export CKPT=$UNPRIMED/ckpt NEW=$UNPRIMED/ckpt LATER=$FSDP/ckpt RUN=run
	export MEGATRON=save
	ckptfs convert "$FIXTURES/safetensors-hf-trainer/ckpt" save --to megatron --megatron-args --bf16
	mkdir run
	ln -s "$CKPT" run/step-1
	for step in 100 200 300; do ln -s "$LATER" "run/step-$step"; done
	export LLM=$FIXTURES/safetensors-hf-trainer/ckpt BASE=base ADAPTER=$FIXTURES/safetensors-peft-trainer/ckpt
	forge 'safetensors("base/model.safetensors", {f"model.layers.{layer}.self_attn.{name}_proj.weight": T([rows, 8])
        for layer in range(2) for name, rows in (("q", 8), ("v", 4))})'
	blocks sh "$ROOT/docs/recipes.md" >recipes.sh
	blocks sh "$ROOT/docs/state.md" >>recipes.sh
	exits 0 bash -eu recipes.sh
	says 'optim/aux_head.bias/exp_avg' 'user.dtype="float32"' '__3_0.distcp'
	[ -L repaired/__0_0.distcp ]
	[ -s run.html ]
	json_has edited/config.json '.vocab_size == 32064 and .tie_word_embeddings and .rms_norm_eps == 1e-5'
	mount_at mnt repaired
	equal "$(distinct mnt/optim/aux_head.weight/exp_avg.bin)" 0
	[[ -s averaged/model.safetensors && -s blended/model.safetensors && -s merged/model.safetensors ]]
	mkdir weights
	mount_at weights published
	equal "$(xattr dtype weights/model/norm.weight.npy)" bfloat16
}
