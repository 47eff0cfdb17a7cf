#!/usr/bin/env bats
# What a folder is taken for: ranks and parts are one checkpoint, and only steps make a run.

load helpers

TRAINER=$FIXTURES/safetensors-hf-trainer

info() {
	ckptfs info --json "$1" | jq -c "$2"
}

# paths CKPT [GLOB]: the paths of the tensors, on one line.
paths() {
	ckptfs ls "$@" | columns path | paste -sd' '
}

@test "a folder for each rank is one checkpoint, whose shards are not shown as weights" {
	in_folders() {
		forge "
for rank, folder in enumerate('$1'.split()):
    torch_save(f'iter/{folder}/model_optim_rng.pt', {'model': {'a.weight': T([2], start=rank)}})
    torch_save(f'iter/{folder}/rng_state_{rank}.pth', {'cpu': T([1])})"
		equal "$(info iter '[.format, .world_size, .counts.model, .other_checkpoints]')" '["torch",2,0,[]]'
		equal "$(ckptfs cat iter extra/model_optim_rng/rank1/model/a.weight.bin | floats)" "1 2"
		exits 0 ckptfs check iter
		refused ckptfs export iter export/model.safetensors out
	}
	for_each in_folders "mp_rank_00 mp_rank_01" "mp_rank_00_000 mp_rank_00_001" "rank_0 rank_1" "rank0 rank1"
}

@test "a rank's folder that has lost its file is damage" {
	forge 'for rank in range(3): torch_save(f"iter/mp_rank_0{rank}/model_optim_rng.pt", {"model": {"w": T([2])}})'
	equal "$(ckptfs cat iter model/w.bin | floats)" "0 1"
	rm iter/mp_rank_02/*
	exits 1 ckptfs check iter
	says mp_rank_02/model_optim_rng.pt
}

@test "folders named for the rank of an adapter are steps" {
	forge '
for name in "rank0", "rank8", "rank16", "lora_rank_0":
    safetensors(f"run/{name}/adapter_model.safetensors", {"w": T([1])})'
	equal "$(info run .steps)" '["lora_rank_0","rank0","rank8","rank16"]'
}

@test "rank folders of several saves are a run of those saves" {
	forge 'for step in 1, 2: torch_save(f"run/step{step}_rank0/model.pt", {"w": T([1], [step])})'
	equal "$(info run .steps)" '["step1_rank0","step2_rank0"]'
	forge 'for step in 1, 2: torch_save(f"run/step{step}_rank1/model.pt", {"w": T([1], [step])})'
	equal "$(info run .steps)" '["step1","step2"]'
	equal "$(info run/step2 .world_size)" 2
	equal "$(ckptfs cat run step2/model/w.bin | floats)" 2
}

@test "numbered files with no key in common are one model" {
	in_pieces() {
		forge "
for number, key in enumerate('abc', start=1):
    name = 'ckpt/' + '$1'.format(number)
    (safetensors if name.endswith('s') else torch_save)(name, {f'{key}.weight': T([1], [number])})"
		equal "$(paths ckpt)" "model/a.weight model/b.weight model/c.weight"
		silent ckptfs cat ckpt problems.txt
		rm ckpt/*2*
		exits 1 ckptfs check ckpt
		says '2.*is missing'
		refused ckptfs export ckpt export/model.safetensors out
	}
	for_each in_pieces 'hf_model_{:04}_0.pt' 'llama.part{}.pth' 'shard_{}.pt' 'weights.{:02}.safetensors'
}

@test "numbered files with the same keys are steps, or ranks if they are called shards" {
	forge '
for n in 1, 2:
    torch_save(f"padded/ckpt_000{n}.pt", {"w": T([1], [n])})
    torch_save(f"phases/model_part{n}.pt", {"w": T([1], [n])})
    torch_save(f"ranks/model_shard_{n - 1}.pt", {"w": T([1], [n])})
    torch_save(f"rivals/model{n}.pt", {f"w{n}": T([1], [n])})'
	equal "$(info padded .steps)" '["ckpt_0001.pt","ckpt_0002.pt"]'
	equal "$(info phases .steps)" '["model_part1.pt","model_part2.pt"]'
	equal "$(info rivals .steps)" '["model1.pt","model2.pt"]'
	equal "$(info ranks '[.world_size, .counts.model]')" '[2,0]'
}

@test "the pieces of each of torchtune's epochs are one step" {
	forge '
for epoch in 0, 1:
    for number, key in enumerate("ab", start=1):
        torch_save(f"run/hf_model_000{number}_{epoch}.pt", {f"{key}.weight": T([1], [epoch])})
torch_save("run/recipe_state.pt", {"optimizer": training({"w": T([1])}, ["w"])["optim"]})'
	equal "$(info run .steps)" '["hf_model_0","hf_model_1"]'
	mount_at mnt run
	equal "$(cat mnt/hf_model_1/model/{a,b}.weight.bin | floats)" "1 1"
}

@test "a diffusers pipeline is one checkpoint, whose denoiser is the model" {
	pipeline() {
		forge "
for number, name in enumerate(['text_encoder', '$1', 'vae', 'checkpoint-5']):
    stem = 'model' if name == 'text_encoder' else 'diffusion_pytorch_model'
    safetensors(f'ckpt/{name}/{stem}.safetensors', {'a.weight': T([1], [number])})
    write(f'ckpt/{name}/config.json', b'{}')
write('ckpt/scheduler/scheduler_config.json', b'{}')
write('ckpt/model_index.json', b'{}')"
		equal "$(info ckpt '[.format, .other_checkpoints]')" '["safetensors",["checkpoint-5"]]'
		equal "$(paths ckpt)" "extra/text_encoder/model/a.weight extra/vae/diffusion_pytorch_model/a.weight model/a.weight"
		equal "$(ckptfs cat ckpt model/a.weight.bin | floats)" 1
		equal "$(ckptfs cat --model-key vae/diffusion_pytorch_model ckpt model/a.weight.bin | floats)" 2
		rm ckpt/model_index.json
		equal "$(ckptfs cat ckpt model/a.weight.bin | floats)" 1
	}
	for_each pipeline unet transformer
}

@test "a named PEFT adapter goes with the optimizer beside its folder" {
	forge '
state = training({"a.lora_A.weight": T([2])}, ["a.lora_A.weight"])
for folder in "ckpt/mine", "run/epoch_1", "run/epoch_2":
    safetensors(f"{folder}/adapter_model.safetensors", state["model"])
    write(f"{folder}/adapter_config.json", b"{\"r\": 2}")
for folder in "ckpt", "run":
    torch_save(f"{folder}/optimizer.pt", state["optim"])'
	equal "$(paths ckpt)" "model/a.lora_A.weight $(echo optim/a.lora_A.weight/{exp_avg,exp_avg_sq,step})"
	equal "$(ckptfs cat ckpt extra/mine/adapter_config.json | jq .r)" 2
	equal "$(info run .steps)" '["epoch_1","epoch_2"]'
}

@test "verl's data.pt is not a step" {
	forge '
torch_save("step/actor/model_world_size_1_rank_0.pt", {"w": T([1])})
torch_save("step/data.pt", {"position": 5})'
	equal "$(info step .steps)" '["actor"]'
}

@test "Accelerate's shards stay the model beside a merged file" {
	case=$FIXTURES/dcp-accelerate
	copy_case "$case"
	forge 'safetensors("ckpt/model.safetensors", {"stale.weight": T([2])})'
	mount_at mnt ckpt
	matches mnt "$case/expected.tsv"
	equal "$(floats mnt/extra/model/stale.weight.bin)" "0 1"
	[[ -s mnt/export/dcp/pytorch_model_fsdp_0/.metadata && -s mnt/export/dcp/optimizer_0/.metadata ]]
}

@test "a part's folder that cannot be listed is lost, not empty" {
	unlistable() {
		copy_case "$FIXTURES/dcp-accelerate"
		if [[ $1 == mode ]]; then
			chmod 000 ckpt/optimizer_0
		else
			rm -r ckpt/optimizer_0
			ln -s nowhere ckpt/optimizer_0
		fi
		exits 1 unprivileged check ckpt
		says optimizer_0
		refused unprivileged export ckpt export/state.pt state.pt
		unprivileged export ckpt export/model.safetensors model.safetensors
	}
	for_each unlistable mode link
}

@test "look-ups in a run do not each list its folder" {
	many() {
		forge "
for step in range(300):
    for name in '$1'.format(step).split():
        torch_save(f'run/{name}', {'w': T([1])})"
		mount_at mnt run
		equal "$(find mnt/ -mindepth 1 -maxdepth 1 | wc -l)" 300
		listings=$(python3 "$TOOLS/count_listings.py" run ls -l mnt)
		((listings < 100)) || fail "the folder was listed $listings times"
	}
	for_each many 'ckpt_{}.pt' 'model_{}.pt' 'ckpt{0}_rank0.pt ckpt{0}_rank1.pt'
}

@test "a file that is added to a run or taken from it shows at once" {
	forge 'for step in 1, 2, 3: torch_save(f"run/ckpt_{step}.pt", {"w": T([1], [step])})'
	mount_at mnt run
	equal "$(floats mnt/ckpt_1.pt/model/w.bin)" 1
	mv run/ckpt_{3,4}.pt
	equal "$(floats mnt/ckpt_4.pt/model/w.bin)" 3
	[[ ! -e mnt/ckpt_3.pt ]]
}

# spoil HOW:FILE damages that file of checkpoint-3, which check must then name, and which the weights do not need.
spoil() {
	local file=checkpoint-3/${1#*:}
	exits 0 ckptfs check checkpoint-3
	case ${1%:*} in
	halve) halve "$file" ;;
	empty) : >"$file" ;;
	esac
	exits 1 ckptfs check checkpoint-3
	says "^error.*${1#*:}"
	ckptfs export checkpoint-3 export/model.safetensors model.safetensors
}

@test "check names a damaged side file of the Trainer" {
	spoil_plain() {
		copy_case "$TRAINER" checkpoint-3
		spoil "$1"
	}
	for_each spoil_plain halve:{scheduler.pt,rng_state.pth,config.json} {empty,halve}:trainer_state.json empty:config.json
}

# A Trainer's checkpoint-3, with DeepSpeed's tag and a merged model.
trainer_with_tag() {
	copy_case "$ZERO2" "$1"
	cp "$TRAINER"/ckpt/{config.json,model.safetensors,scheduler.pt,trainer_state.json,training_args.bin} "$1"
	cp "$TRAINER/ckpt/rng_state.pth" "$1/rng_state_0.pth"
	chmod -R u+w "$1"
}

@test "check names a damaged file beside DeepSpeed's tag" {
	spoil_beside() {
		trainer_with_tag checkpoint-3
		spoil "$1"
		ckptfs export checkpoint-3 export/state.pt state.pt
	}
	for_each spoil_beside halve:{scheduler.pt,rng_state_0.pth,model.safetensors} empty:{trainer_state,config}.json
}

@test "the Trainer's files beside a tag are under extra/, and change nothing else" {
	copy_case "$ZERO2" saved
	before=$(info saved '[.checkpoint, .overlay, .format]')
	ckptfs ls saved >before.tsv
	mount_at mnt saved --allow-overwrite
	forge 'raw("mnt/optim/blocks.0.down.bias/step.bin", T([], [9]))'
	ckptfs unmount mnt
	trainer_with_tag beside
	find beside -maxdepth 1 -type f -exec cp -t saved {} +
	for ckpt in saved saved/global_step3; do
		equal "$(info $ckpt '[.checkpoint, .overlay, .format]')" "$before"
		equal "$(ckptfs cat $ckpt extra/trainer_state.json | jq .global_step)" "$(jq .global_step saved/trainer_state.json)"
		ckptfs cat $ckpt extra/scheduler.json | jq -e .last_epoch
		equal "$(ckptfs ls $ckpt | columns path | grep -vxFf <(columns path <before.tsv))" extra/rng_state_0/cpu
		equal "$(ckptfs cat $ckpt optim/blocks.0.down.bias/step.bin | floats)" 9
	done
}

@test "the files above a tag are read only if they are of its save, and lead no further" {
	trainer_with_tag saved
	cp -r saved/global_step3 saved/global_step2
	refused ckptfs cat saved/global_step2 extra/trainer_state.json
	forge 'safetensors("secret.safetensors", {"w": T([2])})'
	jq -n '{weight_map: {w: "../secret.safetensors"}}' >saved/model.safetensors.index.json
	exits 1 ckptfs check saved
	says 'secret.safetensors.*outside'
}

@test "a Trainer's step with a tag is left out of its run until the state is written" {
	mkdir run
	trainer_with_tag run/checkpoint-3
	copy_case "$TRAINER" run/checkpoint-2
	mv run/checkpoint-3/trainer_state.json .
	equal "$(info run .steps)" '["checkpoint-2"]'
	mv trainer_state.json run/checkpoint-3
	equal "$(info run .steps)" '["checkpoint-2","checkpoint-3"]'
}
