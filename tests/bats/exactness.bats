#!/usr/bin/env bats
# An export is exact, or says what it lacks, or is refused; and check tells whether a run can resume.

load helpers

TRAINER=$FIXTURES/safetensors-hf-trainer

# with_master VALUES: ./ckpt has the weight [1, 2] and this master.
with_master() {
	forge "
state = training({'w': T([2], [1, 2])}, stepped=['w'])
state['optim']['state']['w']['fp32'] = T([2], $1)
dcp('ckpt', state)"
}

@test "a stale master is an error, and nothing takes it without --inexact" {
	with_master '[1, 2.5]'
	exits 1 ckptfs check ckpt
	says $'^error\toptim/w/fp32\t\\[1\\]'
	refused ckptfs export ckpt views/weights=master/export/model.safetensors out
	says 'optim/w/fp32' --inexact
	refused ckptfs export ckpt export/universal out
	says 'optim/w/fp32'
	[[ ! -e out ]]
	equal "$(ckptfs cat --inexact ckpt views/weights=master/model/w.bin | floats)" "1 2.5"
}

@test "a master may be one unit in the last place from its weight, and no more" {
	with_master '[1, 2 + 2**-22]'
	exits 0 ckptfs check ckpt
	with_master '[1, 2 + 2**-21]'
	exits 1 ckptfs check ckpt
}

@test "an export that gives masters to a plain optimizer says so" {
	exits 0 ckptfs export "$ZERO2/ckpt" export/state.pt with.pt
	says 'masters as the state .fp32.'
	exits 0 ckptfs export "$ZERO2/ckpt" 'views/weights=master,skip=optim*fp32/export/state.pt' without.pt
	never_says 'masters as the state'
}

@test "an export names the scheduler, the generators and the data position that it loses" {
	exits 0 ckptfs export "$TRAINER/ckpt" export/state.pt out.pt
	says 'the scheduler' 'random number generators' 'position in the data'
}

@test "a cast changes the dtype in config.json, and nothing else" {
	forge 'safetensors("ckpt/model.safetensors", {"w": T([2])})'
	printf '{\n "torch_dtype": "float32",\n "note": "dtype", "text_config": {"dtype": "float32"}\n}\n' >ckpt/config.json
	ckptfs cat ckpt views/dtype=bfloat16/export/hf/config.json | cmp - <(sed s/float32/bfloat16/ ckpt/config.json)
	ckptfs cat ckpt export/hf/config.json | cmp - ckpt/config.json
}

@test "export/hf has the tokenizer and all the code that the config needs, and names the other files" {
	forge 'safetensors("ckpt/model.safetensors", {"w": T([2])})'
	echo '{"auto_map": {"AutoModel": "net.Net"}}' >ckpt/config.json
	echo 'from .layers import Block' >ckpt/net.py
	touch ckpt/{layers.py,unused.py,spiece.model,qwen.tiktoken}
	exits 0 ckptfs export ckpt export/hf out
	says 'leaves out unused.py'
	equal "$(listing out)" \
		"config.json layers.py model-00001-of-00001.safetensors model.safetensors.index.json net.py qwen.tiktoken spiece.model"
}

@test "export/hf keeps an adapter an adapter" {
	forge 'torch_save("ckpt/pytorch_model.bin", {
	"base_model.model.q.base_layer.weight": T([2, 2]), "base_model.model.q.lora_A.default.weight": T([1, 2], start=7)})'
	echo '{"peft_type": "LORA"}' >ckpt/adapter_config.json
	ckptfs export ckpt export/hf out
	equal "$(listing out)" "adapter_config.json adapter_model.safetensors"
	equal "$(ckptfs ls out | columns path)" "model/base_model.model.q.lora_A.weight"
}

# damaged FILE: check finds it, in a Trainer's folder.
damaged() {
	copy_case "$TRAINER"
	case $1 in
	*.json) : >"ckpt/$1" ;;
	*) halve "ckpt/$1" ;;
	esac
	exits 1 ckptfs check ckpt
	says "^error.*$1"
}

@test "check finds damage in the Trainer's own files" {
	for_each damaged scheduler.pt trainer_state.json rng_state.pth
}

@test "check finds a damaged model.safetensors beside a ZeRO tag" {
	copy_case "$ZERO2"
	cp "$TRAINER"/ckpt/{model.safetensors,trainer_state.json} ckpt/
	exits 0 ckptfs check ckpt
	halve ckpt/model.safetensors
	exits 1 ckptfs check ckpt
	says '^error.*model.safetensors'
}

@test "check notes a trainer and an optimizer that are at different steps" {
	copy_case "$TRAINER"
	exits 0 ckptfs check ckpt
	never_says 'different saves'
	jq '.global_step = 700' "$TRAINER/ckpt/trainer_state.json" >ckpt/trainer_state.json
	exits 0 ckptfs check ckpt
	says '^note.*trainer is at step 700'
}

# lacking FILE: only --resumable minds.
lacking() {
	copy_case "$TRAINER"
	rm "ckpt/$1"
	exits 0 ckptfs check ckpt
	exits 1 ckptfs check --resumable ckpt
	says "^error.*${1%.*}"
}

@test "check --resumable fails where a part that the trainer needs is absent" {
	exits 0 ckptfs check --resumable "$TRAINER/ckpt"
	for_each lacking scheduler.pt trainer_state.json optimizer.pt rng_state.pth
	exits 1 ckptfs check --resumable "$UNPRIMED/ckpt"
	says 'have no state'
}

@test "on a terminal, check ends with what it checked and passed over" {
	copy_case "$TRAINER"
	touch ckpt/notes.txt
	exits 0 on_terminal check ckpt
	says '^checked: [0-9]+ tensors' '^passed over:.*checksum: model.safetensors' '^passed over:.*notes.txt'
}
