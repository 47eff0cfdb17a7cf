#!/usr/bin/env bats
# Help, and answers to mistakes on the command line.

load helpers

COMMANDS=(mount unmount info ls cat export prime revert stats check diff sum)

@test "--help lists every command" {
	exits 0 ckptfs --help
	says "${COMMANDS[@]/#/\\b}"
}

@test "--version gives a version" {
	exits 0 ckptfs --version
	says '^ckptfs [0-9]+\.[0-9]+'
}

@test "each command's --help has an example" {
	for command in "${COMMANDS[@]}"; do
		exits 0 ckptfs "$command" --help
		output=$(sed -n '/[Ee]xample/,$p' <<<"$output")
		says "ckptfs $command "
	done
}

@test "a command without its operands shows its usage" {
	exits 2 ckptfs
	says usage
	for command in "${COMMANDS[@]}"; do
		refused ckptfs "$command"
		says "ckptfs $command"
	done
}

@test "a mistyped command suggests the nearest" {
	refused ckptfs stast "$FSDP/ckpt"
	says stast '\bstats\b'
	refused ckptfs moutn "$FSDP/ckpt" mnt
	says moutn '\bmount\b'
}

@test "a mistyped path suggests the nearest" {
	refused ckptfs cat "$FSDP/ckpt" model/gate.wieght.npy
	says 'gate\.wieght' 'gate\.weight'
	refused ckptfs cat "$FSDP/ckpt" optim/norm.bais/exp_avg.npy
	says 'norm\.bias'
	refused ckptfs export "$FSDP/ckpt" export/stat.pt out
	says 'state\.pt'
	refused ckptfs export "$FSDP/ckpt" dcp out
	says 'nearest is export/dcp'
	refused ckptfs export "$FSDP/ckpt" views/dim0=2/hf out
	says 'nearest is views/dim0=2/export/hf'
}

@test "a file exported to a folder suggests a name in it" {
	mkdir out
	refused ckptfs export "$FSDP/ckpt" export/state.pt out
	says 'such as .*/out/state\.pt'
}

@test "one rank's file of DeepSpeed points to its folder" {
	exits 0 ckptfs cat "$ZERO2"/ckpt/*/mp_rank_00_model_states.pt problems.txt
	says 'give its folder'
}

@test "a bad option is named" {
	refused ckptfs ls --frobnicate "$FSDP/ckpt"
	says frobnicate
	refused ckptfs ls "$FSDP/ckpt" --names
	says names
	for count in many -1 2x; do
		refused ckptfs stats --threads "$count" "$FSDP/ckpt"
		says threads
	done
}
