#!/usr/bin/env bats
# Accidents that only a step's place in its run reveals.

load helpers

setup() {
	common_setup
	forge '
for step in (8, 9, 10, 11):
    safetensors(f"run/step-{step}/model.safetensors", {"w": T([64], [100 + step + i for i in range(64)])})'
}

@test "a save that was just cut short is damage if a later one has finished" {
	halve run/step-11/model.safetensors
	exits 0 ckptfs check run
	says 'step-11\snote.*not finished'
	halve run/step-9/model.safetensors
	exits 1 ckptfs check run
	says 'step-9\serror.*model.safetensors' 'step-11\snote' 'last good step: step-10'
	exits 1 ckptfs timeline run
	says 'step-9 is skipped: .*model.safetensors'
}

@test "a step that has lost its file of weights is damage, unless no step has one" {
	for step in run/*; do cp "$FIXTURES/safetensors-hf-trainer/ckpt/optimizer.pt" "$step"; done
	exits 0 ckptfs check run
	rm run/step-11/model.safetensors
	exits 1 ckptfs check run
	says 'step-11\serror.*no weights, though step-10 has' 'last good step: step-10'
	exits 1 ckptfs timeline run
	says 'step-11 is skipped: it has no weights'
	rm run/*/model.safetensors
	exits 0 ckptfs check run
}

@test "merge does not weigh steps in a shell's order unremarked" {
	refused ckptfs merge run/step-* --ema 0.5 -o out
	says 'step-8 comes after run/step-11' --last
	exits 0 ckptfs merge run/step-* --weights 1,2,3,4 -o weighted
	says 'step-8 comes after run/step-11'
	exits 0 ckptfs merge run/step-{8..11} --ema 0.5 -o out
	exits 0 ckptfs merge run/step-{11..8} --ema 0.5 -o backwards
}
