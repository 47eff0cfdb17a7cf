#!/usr/bin/env bats
# Names for a Trainer's ids: from config.json, from another checkpoint, and from a ckptfs.names.

load helpers

TRAINER=$FIXTURES/safetensors-hf-trainer
PEFT=$FIXTURES/safetensors-peft-trainer

named_by() {
	ckptfs ls "$@" optim | columns named_by | sort -u
}

# edit FILE FILTER
edit() {
	jq "$2" "$1" >edited
	mv edited "$1"
}

# Two equal weights and Adam's state under ids, in the file given. The moments of id 1 start at 100.
ambiguous() {
	forge "
model = {'a': T([2]), 'b': T([2]), 'c': T([2])}
optimizer = {'state': {0: adam(T([2])), 1: adam(T([2]), 100)}, 'param_groups': [adamw_group([0, 1])]}
torch_save('$1', {'model': model, 'optimizer': optimizer})"
}

@test "config.json names the ids, in the SQL view too, unless --no-infer" {
	mount_at mnt "$TRAINER/ckpt"
	matches mnt "$TRAINER/expected.tsv"
	equal "$(sqlite3 "$(jq -r .index mnt/info.json)" 'SELECT DISTINCT named_by FROM tensors WHERE state NOT NULL')" architecture
	equal "$(named_by --no-infer "$TRAINER/ckpt")" none
}

@test "an unknown family or release is not guessed, and problems.txt says why" {
	copy_case "$TRAINER"
	while IFS='|' read -r change cause; do
		jq "$change" "$TRAINER/ckpt/config.json" >ckpt/config.json
		equal "$(named_by ckpt)" none
		exits 0 ckptfs cat ckpt problems.txt
		says "$cause" --names
	done <<-'ROWS'
		.model_type = "xglm"|'xglm' model is not known
		.model_type = "phi3"|phi3 model has no parameter
		del(.model_type)|no model_type
		.transformers_version = "99.0.0"|not for 99.0.0
		.transformers_version = "4.40.2"|not for 4.40.2
		.transformers_version = 5|without transformers_version
		[]|no model_type
	ROWS
}

@test "config.json names nothing for a model with its own code, or for another trainer" {
	copy_case "$TRAINER"
	edit ckpt/config.json '.auto_map = {}'
	equal "$(named_by ckpt)" architecture
	touch ckpt/modeling_mine.py
	equal "$(named_by ckpt)" none
	rm ckpt/{modeling_mine.py,trainer_state.json}
	equal "$(named_by ckpt)" none
}

@test "an adapter is named by its shapes, if it is of a known kind and release" {
	mount_at mnt "$PEFT/ckpt"
	matches mnt "$PEFT/expected.tsv"
	for change in '.peft_type = "ADALORA"' '.peft_version = "9.0.0"'; do
		rm -rf ckpt
		copy_case "$PEFT"
		edit ckpt/adapter_config.json "$change"
		equal "$(named_by ckpt)" none
	done
}

@test "an adapter whose shapes leave a choice needs its base's config.json, which is read again when it changes" {
	forge '
names = [f"base_model.model.model.layers.0.self_attn.{x}_proj.lora_{y}.weight" for x in "qk" for y in "AB"]
safetensors("run/checkpoint-1/adapter_model.safetensors", {name: T([1, 1]) for name in sorted(names)})
state = {id: adam(T([1, 1]), id) for id in range(4)}
torch_save("run/checkpoint-1/optimizer.pt", {"state": state, "param_groups": [adamw_group(range(4)), adamw_group([])]})'
	cp "$PEFT"/ckpt/*.json run/checkpoint-1
	exits 0 ckptfs cat run/checkpoint-1 problems.txt
	says --hf-assets
	mount_at mnt run/checkpoint-1 --hf-assets "$TRAINER/ckpt"
	equal "$(cat mnt/optim/*.{q,k}_proj.lora_B.weight/exp_avg.bin | floats)" "1 3"
	echo '{"model_type": "llama"}' >run/config.json
	equal "$(named_by run/checkpoint-1)" architecture
	echo '{"model_type": "other"}' >run/config.json
	equal "$(named_by run/checkpoint-1)" none
}

@test "ckptfs.names is read from the checkpoint, or else from its run, and --names comes first" {
	ambiguous run/step-1/state.pt
	equal "$(named_by run/step-1)" none
	second() {
		ckptfs cat "$@" param_groups.json | jq -r '.[0].params[1]'
	}
	printf 'a\nb\n' >run/ckptfs.names
	equal "$(second run/step-1) $(named_by run/step-1)" "b user"
	printf 'a\nc\n' >run/ckptfs.names
	equal "$(second run/step-1)" c
	printf 'c\na\n' >run/step-1/ckptfs.names
	add_bom_and_crlf run/step-1/ckptfs.names
	equal "$(second run/step-1) $(second run/step-1/state.pt)" "a a"
	printf 'c\nb\n' >names.txt
	equal "$(second --names names.txt run/step-1)" b
	echo a >run/step-1/ckptfs.names
	refused ckptfs ls run/step-1
	says step-1/ckptfs.names '1 names'
}

@test "a mounted run notices its ckptfs.names" {
	ambiguous run/step-1/state.pt
	ambiguous run/step-2/state.pt
	mount_at mnt run
	equal "$(listing mnt/step-1/optim)" "#0 #1"
	printf 'a\nc\n' >run/ckptfs.names
	wait_until test -e mnt/step-1/optim/c
}

@test "an overlay is never laid over other names than those that it was written under" {
	ambiguous ckpt/state.pt
	printf 'a\nb\n' >names.txt
	ckptfs prime --names names.txt ckpt model/c
	mv names.txt ckpt/ckptfs.names
	equal "$(ckptfs ls ckpt optim/c | columns origin | sort -u)" primed
	printf 'c\nb\n' >ckpt/ckptfs.names
	refused ckptfs ls ckpt
	says 'other naming options' ckptfs.names
}

@test "--names-from takes the order of another checkpoint's groups, if they are the same" {
	ambiguous a.pt
	named() {
		forge "dcp('$1', {'model': {name: T([2]) for name in 'abc'}, 'optim': {'state': {}, 'param_groups': list(map(adamw_group, $2))}})"
	}
	for pair in ca:a bc:c; do
		rm -rf other
		named other "['${pair%:*}', '']"
		equal "$(ckptfs cat --names-from other a.pt "optim/${pair#*:}/exp_avg.bin" | floats)" "100 101"
	done
	named split "['a', 'b']"
	refused ckptfs ls --names-from split a.pt
	says '--names-from split' 'same groups'
	refused ckptfs ls --names-from a.pt a.pt
	says 'do not name'
	refused ckptfs ls --names-from absent a.pt
	says '--names-from' absent
	refused ckptfs ls --names-from other --names "$TRAINER/param-names.txt" a.pt
	says either
}

@test "a checkpoint that is written for the Trainer keeps its names when a weight is frozen" {
	cp -r "$TRAINER/ckpt" llm
	ckptfs edit llm --drop optim/model.layers.0.input_layernorm.weight
	ckptfs convert llm out --to trainer
	equal "$(named_by out)" user
	diff <(ckptfs sum llm 'optim/*' | sort) <(ckptfs sum out 'optim/*' | sort)
}
