#!/usr/bin/env bats
# ckptfs convert, to and from Megatron-LM. That Megatron resumes from the output is tested in tests/interop/megatron.

load helpers

TRAINER=$FIXTURES/safetensors-hf-trainer/ckpt

# common FOLDER NAME FILTER: a part of what the save folder has beside its tensors.
common() {
	ckptfs cat "$1"/iter_* "extra/$2.json" | jq -c "$3"
}

@test "--to megatron writes a save folder, and prints the arguments of the model and the run" {
	exits 0 ckptfs convert "$TRAINER" out --to megatron
	says 'resume with: --load "out" --num-layers 2 ' '--num-query-groups 1 ' '--norm-epsilon 1e-06 ' \
		'--disable-bias-linear' '--use-distributed-optimizer' '--global-batch-size 2 --train-iters 3 ' '--lr 0.01 '
	equal "$(listing out)" 'iter_0000003 latest_checkpointed_iteration.txt'
	equal "$(cat out/latest_checkpointed_iteration.txt)" 3
	equal "$(common out args .state.consumed_train_samples)" 6
	equal "$(common out opt_param_scheduler '[.num_steps, .lr_decay_steps, .lr_decay_style]')" '[6,6,"linear"]'
	equal "$(ckptfs cat out/iter_* param_groups.json | jq -c 'map([.wd_mult, .weight_decay, .step])')" '[[1,0.1,3],[0,0,3]]'
	ckptfs check out/iter_*
}

@test "the way back gives the Trainer every weight and state, its groups and its scheduler" {
	ckptfs convert "$TRAINER" out --to megatron --megatron-args --bf16
	equal "$(ckptfs ls out/iter_* 'model/*' | columns dtype | sort -u)" bfloat16
	ckptfs convert out like --like "$TRAINER"
	exits 0 ckptfs convert out to --to trainer --world-size 2
	says "give the new job the source's schedule: linear, with a warm-up of 0 steps, to 0 at step 3"
	says 'logging_steps 500 .the default'
	never_says 'does not carry'
	equal "$(jq -c '[.global_step, .train_batch_size]' to/trainer_state.json)" '[3,1]'
	for back in like to; do
		equal "$(ckptfs sum "$back" 'model/*' 'optim/*' | sort)" "$(ckptfs sum "$TRAINER" 'model/*' 'optim/*' | sort)"
		equal "$(ckptfs cat "$back" extra/scheduler.json | jq -c '[.last_epoch, .base_lrs]')" '[3,[0.01,0.01]]'
		equal "$(ckptfs cat "$back" param_groups.json | jq -c 'map([.initial_lr, .weight_decay, .wd_mult])')" \
			'[[0.01,0.1,null],[0.01,0,null]]'
	done
}

@test "--megatron-args takes a command as a script has it, and what the job has is not asked for again" {
	exits 0 ckptfs convert "$TRAINER" out --to megatron --megatron-args $'torchrun pretrain_gpt.py --swiglu \\\r
		--num-layers=2 --lr "1e-2" --data-path 0.5 a 0.5 b --disable-bias-linear --tensor-model-parallel-size 2'
	never_says '--swiglu|--num-layers|--lr |--disable-bias-linear'
	says '--hidden-size 12' '--padded-vocab-size 38 ' 'padded to 38'
	refused ckptfs convert "$TRAINER" other --to megatron --megatron-args 512
	says 'has no flag in it'
	refused ckptfs convert "$TRAINER" other --to dcp --megatron-args --bf16
	says 'is for --to megatron'
}

@test "a job that would compute something else is refused" {
	refused ckptfs convert "$TRAINER" out --to megatron --megatron-args '--rotary-base 500'
	says 'needs .rotary_base. 10000, and the new job has 500'
	refused ckptfs convert "$TRAINER" out --to megatron --megatron-args '--padded-vocab-size 32'
	says 'has 37 rows'
	refused ckptfs convert "$TRAINER" out --to megatron --megatron-args '--optimizer sgd'
	says "only Adam's state"
	exits 0 ckptfs convert "$TRAINER" out --to megatron --megatron-args '--clip-grad 0.5' --dry-run
	says '--clip-grad 1,'
	[ ! -e out ]
}

@test "without the Trainer's arguments, the batch is asked for and the schedule is checked" {
	cp -r "$TRAINER" src
	rm src/training_args.bin
	refused ckptfs convert src out --to megatron
	says "--megatron-args '--global-batch-size N'"
	refused ckptfs convert src out --to megatron --megatron-args '--global-batch-size 4 --train-iters 6'
	says "next step has the rate 0, and the new job's schedule .* gives 0.005"
	exits 0 ckptfs convert src out --to megatron --megatron-args '--global-batch-size 4'
	says '--override-opt_param-scheduler' 'does not record its course'
	equal "$(common out opt_param_scheduler .num_steps)" 12
}

# with_groups FILTER: the Trainer's checkpoint as ./src, with its groups changed through a mount.
with_groups() {
	cp -r "$TRAINER" src
	mount_at mnt src
	jq "$1" mnt/param_groups.json >groups.json
	cat groups.json >mnt/param_groups.json
}

@test "a decay of the norms is refused, or with --inexact dropped" {
	with_groups '.[1].weight_decay = 0.1'
	refused ckptfs convert src out --to megatron
	says 'norm.* has weight decay 0.1 in the source, and Megatron would give it 0'
	ckptfs convert src out --to megatron --inexact
	equal "$(ckptfs cat out/iter_* param_groups.json | jq -c 'map(.weight_decay)')" '[0.1,0]'
}

@test "a rate of its own is refused" {
	with_groups '.[1].initial_lr = 0.5'
	refused ckptfs convert src out --to megatron
	says 'has a learning rate of its own'
}

@test "steps that differ are refused" {
	cp -r "$TRAINER" src
	mount_at mnt src --allow-overwrite
	printf '\0\0\200\77' >mnt/optim/model.norm.weight/step.bin
	refused ckptfs convert src out --to megatron
	says 'decoder.final_layernorm.weight has taken 1 steps and others 3'
}

@test "weights alone become a release" {
	exits 0 ckptfs convert "$TRAINER" out --to megatron --as skip=optim
	says 'starts a new run'
	never_says 'use-distributed-optimizer'
	equal "$(cat out/latest_checkpointed_iteration.txt)" release
	ckptfs convert out back --to hf
	equal "$(ckptfs sum back 'model/*' | sort)" "$(ckptfs sum "$TRAINER" 'model/*' | sort)"
}

@test "the arguments for an edited run of Megatron's include those that the edits have changed" {
	ckptfs convert "$TRAINER" run --to megatron
	ckptfs edit run --drop-layer 0 --tie output_layer.weight=embedding.word_embeddings.weight --resize '*word_embeddings.weight:0=200'
	exits 0 ckptfs convert run out --to megatron
	says ' --num-layers 1\b' ' --vocab-size 200\b' ' --padded-vocab-size 200\b' 'without the flag that sets .untie'
	equal "$(ckptfs ls out | columns path | grep -E '(embeddings|output_layer).weight(/exp_avg)?$' | xargs)" \
		'model/embedding.word_embeddings.weight optim/embedding.word_embeddings.weight/exp_avg'
	ckptfs convert run hf --to hf
	json_has hf/config.json .tie_word_embeddings
	exits 0 ckptfs convert run saved --to megatron --no-overlay
	[[ $output != *--num-layers* ]]
}

@test "a Trainer gets Megatron's intervals, and an export's refusal names what is refused" {
	ckptfs convert "$TRAINER" out --to megatron
	refused ckptfs export out/iter_* export/hf hf
	says '^ckptfs: export/hf: has the names of megatron'
	ckptfs edit out/iter_* --set extra/args/save_interval=<(echo 40)
	exits 0 ckptfs convert out to --to trainer
	says 'eval_steps 500 .the default., save_steps 40 .Megatron'
	equal "$(jq .save_steps to/trainer_state.json)" 40
}
