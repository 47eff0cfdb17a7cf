#!/usr/bin/env bats
# A seed that ckptfs refuses would leave its reader unfuzzed.

load helpers

@test "each seed of the checkpoint fuzzer is a sound checkpoint of its format" {
	python3 "$ROOT/tests/fuzz/make_seeds.py" made
	for checkpoint in made/checkpoints/*; do
		name=${checkpoint##*/}
		ckptfs check "$checkpoint"
		ckptfs ls "$checkpoint" model/w
		exits 0 ckptfs info "$checkpoint"
		says "format.*${name%%_*}"
		case $name in
		*optimizer | *names | *ids | colossalai | deepspeed*) ckptfs ls "$checkpoint" 'optim/w/*' ;;
		esac
	done
}
