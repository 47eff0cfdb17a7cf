#!/usr/bin/env bats
# Help, and answers to mistakes on the command line.

load helpers

COMMANDS=(convert merge mount unmount info ls cat export prime edit status revert stats check timeline diff sum)

@test "--help lists every command" {
	exits 0 ckptfs --help
	equal "$(sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p' <<<"$output" | xargs)" "${COMMANDS[*]}"
}

@test "help views lists the terms of the manual" {
	exits 0 ckptfs help views
	says '^  split=GLOB:AXIS +the ' '^  saved '
	mapfile -t terms < <(sed -n '/^| term | meaning |/,/^$/s/^| .\([a-z0-9]*=\).*/^  \1/p' "$ROOT/docs/views.md")
	((${#terms[@]} > 5))
	says "${terms[@]}"
}

@test "--version gives a version" {
	exits 0 ckptfs --version
	says '^ckptfs [0-9]+\.[0-9]+'
}

@test "each command's --help has an example" {
	for command in "${COMMANDS[@]}"; do
		exits 0 ckptfs "$command" --help
		output=$(sed -n '/^Example:$/{n;p}' <<<"$output")
		says "^  ckptfs $command "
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

@test "an option may stand anywhere, with its value joined or apart" {
	ckptfs stats --top 2 --sort max "$FSDP/ckpt" 'model/*' >wanted
	equal "$(wc -l <wanted)" 3
	ckptfs stats "$FSDP/ckpt" --top=2 'model/*' --sort=max | cmp - wanted
	POSIXLY_CORRECT=1 ckptfs stats "$FSDP/ckpt" 'model/*' --top 2 --sort max | cmp - wanted
	ln -s "$FSDP/ckpt" ./--json
	ckptfs stats --top 2 --sort max -- --json 'model/*' | cmp - wanted
	ckptfs ls -h | cmp - <(ckptfs ls --help)
	ckptfs mount -oro "$FSDP/ckpt" mnt
	fails touch mnt/model/gate.weight.bin
	says 'Read-only'
}

@test "an option is refused if it is abbreviated, of another command, or has the wrong number of values" {
	refused ckptfs ls --jso "$FSDP/ckpt"
	says 'no option --jso; the nearest is --json'
	refused ckptfs ls --no "$FSDP/ckpt"
	says 'no option --no;'
	refused ckptfs ls --top=1 "$FSDP/ckpt"
	says 'ls has no option --top;'
	refused ckptfs ls -f "$FSDP/ckpt"
	says 'ls has no option -f;'
	refused ckptfs ls --json=yes "$FSDP/ckpt"
	says '--json takes no value'
	for word in -fx --foreground=x; do
		refused ckptfs mount "$word" "$FSDP/ckpt" mnt
		says '-f takes no value'
	done
	refused ckptfs mount "$FSDP/ckpt" mnt -o
	says '-o needs a value'
}
