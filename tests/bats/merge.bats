#!/usr/bin/env bats
# `ckptfs merge`, and mean=.../ in a run. tests/interop/pytorch/test_merge.py compares both with torch and PEFT.

load helpers

# A run whose step N has w = [N, 2N, 3N, 4N], cut another way each time.
setup() {
	common_setup
	forge '
for ways, step in enumerate((3, 9, 12, 15), 1):
    model = {"w": T([4], [step * i for i in (1, 2, 3, 4)], ways=ways), "seen": T([1], [step], "int64")}
    dcp(f"run/step-{step}", training(model, ["w"]))
    write(f"run/step-{step}/config.json", b"{\"step\": %d}" % step)
safetensors("run/final/model.safetensors", {"w": T([4], [0] * 4), "seen": T([1], [0], "int64")})'
}

# value_of FOLDER NAME
value_of() {
	ckptfs cat "$1" "model/$2.bin" | floats
}

# adapter FOLDER JSON: rank 1, for the module `fc` of ./base. The members of JSON are added to its config.
adapter() {
	forge '
safetensors("base/model.safetensors", {"fc.weight": T([2, 3]), "fc.bias": T([2])})
write("base/config.json", b"{}")
safetensors("'"$1"'/adapter_model.safetensors", {
    "base_model.model.fc.lora_A.weight": T([1, 3], [1, 2, 3]), "base_model.model.fc.lora_B.weight": T([2, 1], [1, 10])})'
	echo '{"peft_type": "LORA", "r": 1, "lora_alpha": 2}' | jq ". + ${2:-{\}}" >"$1/adapter_config.json"
}

@test "a mean has normalised weights, and the last input's integers and config" {
	exits 0 ckptfs merge run/final run/step-3 run/step-9 --weights 1,2,5 -o out
	says '0\.625000 \* ".*step-9"' 'load with: from_pretrained'
	equal "$(value_of out w)" "6.375 12.75 19.125 25.5"
	equal "$(ckptfs cat out model/seen.bin | numbers d8)" 9
	json_has out/config.json '.step == 9'
	equal "$(listing out)" "config.json model.safetensors"
}

@test "--last takes the steps by their numbers, and --ema favours the newest" {
	ckptfs merge run --last 3 -o plain
	equal "$(value_of plain w)" "12 24 36 48"
	ckptfs merge run --last 2 --ema 0.5 -o ema
	equal "$(value_of ema w)" "14 28 42 56"
	refused ckptfs merge run --last 5 -o out
	says 'has 4 finished steps'
	rm run/step-15/.metadata
	ckptfs merge run --last 2 -o unfinished
	equal "$(value_of unfinished w)" "10.5 21 31.5 42"
}

@test "--last goes by the step, whatever comes before it in the name" {
	forge '
for loss, step in ((9, 10), (5, 20), (7, 100)):
    torch_save(f"fit/loss=0.{loss}-step={step}.ckpt", {"state_dict": {"w": T([1], [step])}})
torch_save("fit/last.ckpt", {"state_dict": {"w": T([1], [0])}})'
	ckptfs merge fit --last 2 -o out
	equal "$(value_of out w)" 60
}

@test "--path writes any other path, and a merge has no optimizer" {
	ckptfs merge run --last 2 --path model/w.bin --dtype float64 -o w
	equal "$(numbers f8 w)" "13.5 27 40.5 54"
	ckptfs merge run --last 2 --path views/dim0=2/export/dcp -o dcp
	equal "$(ckptfs ls dcp | columns path shards | xargs)" "model/seen 1 model/w 2"
	refused ckptfs merge run --last 2 --path export/optimizer.pt -o out
	ckptfs merge run --last 2 --dry-run -o out
	[ ! -e out ]
}

@test "the bytes do not depend on the threads or the parts" {
	forge '
for i in range(6):
    dcp(f"big/{i}", {"model": {"w": T([300, 700], [(j * (i + 3)) % 1009 / 7 for j in range(210000)], ways=i + 1, axis=i % 2)}})'
	ckptfs merge big/* --threads 1 --dtype bfloat16 -o one
	ckptfs merge big/* --threads 7 --dtype bfloat16 -o seven
	ckptfs merge big/* --dtype bfloat16 -o parts --part 0/2
	ckptfs merge big/* --dtype bfloat16 -o parts --part 1/2 --weights 1,1,1,1,1,2
	[ ! -e parts ]
	ckptfs merge big/* --dtype bfloat16 -o parts --part 1/2
	diff -r one seven
	diff -r one parts
}

@test "masters are what is averaged" {
	ckptfs merge "$ZERO2/ckpt" "$ZERO2/ckpt" "$ZERO2/ckpt" --path export/model.safetensors -o mean.safetensors
	ckptfs export "$ZERO2/ckpt" views/weights=master/export/model.safetensors masters.safetensors
	ckptfs diff mean.safetensors masters.safetensors
	exits 1 ckptfs diff mean.safetensors "$ZERO2/ckpt" 'model/*'
}

@test "names and shapes that differ are listed, and --as mends them" {
	forge 'safetensors("other.safetensors", {"w": T([2, 2]), "net.seen": T([1], [0], "int64")})'
	refused ckptfs merge other.safetensors run/step-3 -o out
	says 'w \(\[2,2\] against \[4\]\)' 'net.seen \(only in the first\)' ' seen \(only in the second\)'
	[ ! -e out ]
	ckptfs merge other.safetensors run/step-3 --as rename=net.:,skip=model/w -o out
	equal "$(ckptfs ls out 'model/*' | columns path)" model/seen
}

@test "float8 codes are scaled before they are added, and other codes are refused" {
	forge '
for name, scale in (("a", 2), ("b", 4)):
    header = b"{\"fc.weight\":{\"dtype\":\"F8_E4M3\",\"shape\":[1,2],\"data_offsets\":[0,2]},\"fc.weight_scale\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[2,6]}}"
    codes = b"\x38\x40" if name == "a" else b"\x40\x48"
    write(name + ".safetensors", struct.pack("<Q", len(header)) + header + codes + struct.pack("<f", scale))
    write(name + "-int.safetensors", struct.pack("<Q", len(header)) + header.replace(b"\"F8_E4M3\"", b"\"I8\"     ") + codes + struct.pack("<f", scale))'
	ckptfs merge a.safetensors b.safetensors -o out
	equal "$(value_of out fc.weight)" "5 10"
	refused ckptfs merge a-int.safetensors b-int.safetensors -o ints
	says quantized
}

@test "NaN and overflow are refused, and leave nothing behind" {
	forge '
safetensors("nan.safetensors", {"w": T([4], [1, float("nan"), 1, 1]), "seen": T([1], [0], "int64")})
safetensors("huge.safetensors", {"w": T([4], [1, 1e6, 1, 1]), "seen": T([1], [0], "int64")})'
	mkdir here
	for option in --threads=1 --dry-run; do
		refused ckptfs merge nan.safetensors run/step-3 -o here/out "$option"
		says 'model/w.* NaN' --inexact
	done
	refused ckptfs merge huge.safetensors run/step-3 --dtype float16 -o here/out
	says 'Inf as float16'
	silent ls -A here
	ckptfs merge nan.safetensors run/step-3 --weights 0,1 -o unread
	ckptfs merge nan.safetensors run/step-3 --inexact -o out
}

@test "a damaged input is refused by its file" {
	rm run/step-9/__1_0.distcp
	refused ckptfs merge run --last 3 -o out
	says 'step-9' '__1_0.distcp'
	[ ! -e out ]
}

@test "OUT is inside no input, and no more readable than any" {
	refused ckptfs merge run/step-3 run/step-9 -o run/step-3/out
	says 'inside the checkpoint'
	chmod -R go-rwx run/step-3
	ckptfs merge run/step-3 run/step-9 -o out
	equal "$(stat -c %a out/model.safetensors)" 600
}

@test "options that make no sense together are refused" {
	while IFS='|' read -r words cause; do
		# shellcheck disable=SC2086
		refused ckptfs merge $words
		says "$cause"
	done <<-'EOF'
		run/step-3 run/step-9|needs -o
		run/step-3 -o out|two checkpoints
		run run -o out|is a run
		run/step-3 --last 2 -o out|is one checkpoint
		run --last 2 --weights 1 -o out|1 weights for 2
		run --last 2 --weights 1,x -o out|must be numbers
		run --last 2 --weights 1,nan -o out|must be numbers
		run --last 2 --weights 1,-1 -o out|more than 0
		run --last 2 --ema 2 -o out|at most 1
		run --last 2 --to trainer -o out|no optimizer
		run --last 2 --lora run -o out|one BASE
	EOF
}

@test "a run's mount has means, with views and exports" {
	mount_at mnt run
	equal "$(floats mnt/mean=last3/model/w.bin)" "12 24 36 48"
	equal "$(floats mnt/mean=step-3+final/views/dim0=2/rank1/model/w.bin)" "4.5 6"
	equal "$(value_of mnt/mean=last2/export/hf w)" "13.5 27 40.5 54"
	json_has mnt/mean=last2/info.json '.counts.optim == 0 and (.merged_from | map(.weight)) == [0.5, 0.5]'
	equal "$(xattr xxh128 mnt/mean=last2/model/w.bin)" "$(xxh128sum <mnt/mean=last2/model/w.bin | cut -d' ' -f1)"
	cp -r mnt/mean=last2 copy
	equal "$(listing mnt)" "final step-12 step-15 step-3 step-9"
	for name in mean= mean=last0 mean=last5 mean=step-3+ mean=step-3+step-4 mean=mean=last2 mean=last2/views/saved; do
		[ ! -e "mnt/$name" ]
	done
	fails cp copy/model/w.npy mnt/mean=last2/model/w.npy
	equal "$(ckptfs cat run mean=last2/model/w.bin | floats)" "13.5 27 40.5 54"
}

@test "last2 follows the run, but not in a file that is open" {
	mount_at mnt run
	exec {held}<mnt/mean=last2/model/w.bin
	cp -r run/step-3 run/step-18
	equal "$(floats mnt/mean=last2/model/w.bin)" "9 18 27 36"
	equal "$(floats <&"$held")" "13.5 27 40.5 54"
	exec {held}<&-
}

@test "a mean follows a write to one of its steps" {
	mount_at mnt run --allow-overwrite
	equal "$(floats mnt/mean=last2/model/w.bin)" "13.5 27 40.5 54"
	head -c 16 /dev/zero >mnt/step-12/model/w.bin
	equal "$(floats mnt/mean=last2/model/w.bin)" "7.5 15 22.5 30"
}

@test "a mean of more steps than stay open is made once" {
	forge '
for step in range(40):
    safetensors(f"long/{step}/model.safetensors", {"w": T([1], [step])})'
	mount_at mnt long
	equal "$(floats mnt/mean=last40/model/w.bin)" 19.5
	equal "$(floats mnt/mean=last40/views/dtype=float32/model/w.bin)" 19.5
	mkdir mnt/mean=last40/views/dim0=2
	equal "$(listing mnt/mean=last40/views/)" dim0=2
}

@test "a mean of steps that differ has only the reason" {
	forge 'safetensors("run/step-20/model.safetensors", {"v": T([1])})'
	mount_at mnt run
	equal "$(listing mnt/mean=last2)" problems.txt
	exits 0 cat mnt/mean=last2/problems.txt
	says 'v \(only in the second\)'
}

@test "a finished run has means too" {
	cp run/final/model.safetensors run/
	mount_at mnt run
	equal "$(floats mnt/mean=last2/model/w.bin)" "13.5 27 40.5 54"
	equal "$(floats mnt/steps/mean=step-3+step-9/model/w.bin)" "6 12 18 24"
	[[ ! -e mnt/mean=last2/steps && ! -e mnt/views/dim0=2/mean=last2 ]]
	ckptfs merge run --last 2 -o out
	equal "$(value_of out w)" "13.5 27 40.5 54"
}

@test "an adapter is folded in, and brings its tokenizer" {
	adapter lora
	echo '{}' | tee base/tokenizer_config.json base/vocab.json >base/generation_config.json
	echo '{"chat_template": "new"}' >lora/tokenizer_config.json
	add_bom_and_crlf lora/adapter_config.json
	ckptfs merge base --lora lora -o out
	equal "$(value_of out fc.weight)" "2 5 8 23 44 65"
	equal "$(listing out)" "config.json generation_config.json model.safetensors tokenizer_config.json"
	cmp {lora,out}/tokenizer_config.json
	ckptfs merge base --lora lora --hf-assets lora -o assets
	equal "$(listing assets)" "model.safetensors tokenizer_config.json"
}

@test "an adapter without its config needs --lora-config" {
	adapter lora
	mv lora/adapter_config.json elsewhere.json
	refused ckptfs merge base --lora lora -o out
	says --lora-config
	ckptfs merge base --lora lora --lora-config elsewhere.json -o out
	equal "$(value_of out fc.weight)" "2 5 8 23 44 65"
}

@test "an unknown setting of an adapter is named" {
	adapter lora '{lorap_emb_lr: 1e-6, lora_dropout: 0.1}'
	exits 0 ckptfs merge base --lora lora -o out
	says lorap_emb_lr
	[[ $output != *lora_dropout* ]]
}

@test "ensure_weight_tying keeps a tie only where PEFT has kept it" {
	forge '
safetensors("base/model.safetensors", {"transformer.wte.weight": T([2, 1], [1, 2]), "transformer.h.0.mlp.c_fc.weight": T([2, 3])})
write("base/config.json", b"{\"model_type\": \"gpt2\", \"architectures\": [\"GPT2LMHeadModel\"], \"tie_word_embeddings\": true}")
for folder, copies in {"one": ["transformer.wte"], "both": ["transformer.wte", "lm_head"]}.items():
    weights = {"transformer.h.0.mlp.c_fc.lora_A": T([1, 3]), "transformer.h.0.mlp.c_fc.lora_B": T([2, 1])} | {c: T([2, 1], [7, 8]) for c in copies}
    safetensors(f"{folder}/adapter_model.safetensors", {f"base_model.model.{k}.weight": v for k, v in weights.items()})'
	echo '{"peft_type": "LORA", "r": 1, "modules_to_save": ["wte"], "ensure_weight_tying": true}' >config.json
	ckptfs merge base --lora one --lora-config config.json -o untied
	equal "$(value_of untied transformer.wte.weight), $(value_of untied lm_head.weight)" "7 8, 1 2"
	json_has untied/config.json '.tie_word_embeddings == false'
	ckptfs merge base --lora both --lora-config config.json -o tied
	equal "$(value_of tied transformer.wte.weight)" "7 8"
	json_has tied/config.json .tie_word_embeddings
}

@test "other kinds of adapter, and wrong configs, are refused by name" {
	while IFS='|' read -r members cause; do
		adapter lora "$members"
		refused ckptfs merge base --lora lora -o out
		says "$cause"
	done <<-'EOF'
		{"peft_type": "IA3"}|IA3
		{"use_dora": true}|DoRA
		{"target_parameters": ["experts"]}|target_parameters
		{"init_lora_weights": "pissa_niter_4"}|pissa
		{"use_next_years_lora": true}|use_next_years_lora
		{"r": 2}|rank 2
		{"use_rslora": 1}|true or false for use_rslora
		{"lora_alpha": "two"}|not a number
		{"alpha_pattern": {"(": 1}}|alpha_pattern
	EOF
	adapter lora
	refused ckptfs merge run/step-3 --lora lora -o out
	says 'lacks 1 .* fc.weight'
	refused ckptfs merge lora --lora base -o out
	says 'itself an adapter'
	[ ! -e out ]
}
