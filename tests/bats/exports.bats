#!/usr/bin/env bats
# The virtual checkpoints under export/, mounted again.

load helpers

# The digests of a tree's tensors, for exports whose keys are not the tree's.
digests() {
	find "$1/" -name '*.npy' ! -path '*/extra/param_groups/*' | sed 's/npy$/bin/' | xargs -d'\n' sha256sum | cut -c-64 | sort
}

# DeepSpeed wants float32, so only what was saved as such keeps its bytes.
universal_matches() {
	awk -F'\t' '$2 == "float32" && $1 ~ /\/(fp32|exp_avg|exp_avg_sq|step)$/' optim.tsv >universal.tsv
	[[ ! -s universal.tsv ]] || has_values universal universal.tsv
}

round_trip() {
	local tree=mnt source=$1/ckpt expected=$1/expected.tsv path kind options
	[[ -e $expected ]] || tree=mnt/4 source=$1/ckpt/4 expected=$1/expected-4.tsv
	mount_case "$1"
	grep -v ^extra/ "$expected" >all.tsv
	# safetensors has no complex128.
	grep ^model/ all.tsv | grep -vw complex128 >model.tsv
	grep ^optim/ all.tsv >optim.tsv || true
	ls -d $tree/export/{model.safetensors,state.pt,dcp,hf} >/dev/null
	[[ ! -s optim.tsv || -e $tree/export/optim.safetensors ]]
	for path in "$tree"/export/*; do
		kind=${path##*/} options=()
		[[ -s optim.tsv || $kind != optim* ]] || continue
		echo "$kind"
		# These loaders would start afresh what was saved in parts.
		if [[ $1:$kind == *torchao-adamw8bit:universal || $1:$kind == *torchao-int8:@(hf|universal) ]]; then
			refused ckptfs export "$source" "export/$kind" out
			says 'not a dense tensor'
			continue
		fi
		if [[ $1:$kind == */megatron-@(dp-reshardable|legacy|model-space):hf ]]; then
			refused ckptfs export "$source" export/hf out
			says arch=hf
			continue
		fi
		if [[ $1 == *lightning-averaging && $kind == @(dcp|state.pt|universal) ]]; then
			refused ckptfs export "$source" "export/$kind" out
			continue
		fi
		# A DCP keeps its keys, and so any integer ids.
		[[ $kind != dcp || ! -e $source/.metadata ]] || options=("${NAMES[@]}")
		mount_at "$kind" "$path" "${options[@]}"
		case $kind in
		model.safetensors | hf) matches "$kind" model.tsv ;;
		state.pt | dcp) matches "$kind" all.tsv ;;
		optim.safetensors | optimizer.pt) diff <(digests "$kind") <(cut -f4 optim.tsv | sort) ;;
		universal) universal_matches ;;
		*) fail "there is no test for this export" ;;
		esac
		fusermount3 -u "$kind"
	done
}

@test "every export of every DCP fixture mounts again to the expected values" {
	for_each round_trip "$FIXTURES"/dcp-*
}

@test "every export of every DeepSpeed fixture mounts again to the expected values" {
	for_each round_trip "$FIXTURES"/deepspeed-*
}

@test "every export of every other fixture mounts again to the expected values" {
	mapfile -t cases < <(printf '%s\n' "$FIXTURES"/*/ | grep -Ev '/(dcp|deepspeed)-[^/]*/$')
	for_each round_trip "${cases[@]%/}"
}

@test "an Adam checkpoint whose order is known has all seven exports" {
	mount_case "$ZERO2"
	exits 0 listing mnt/export
	says dcp hf model.safetensors optim.safetensors state.pt universal
	mount_at second "$FIXTURES/torch-positional-state/ckpt"
	equal "$(listing second/export)" "dcp hf model.safetensors optim.safetensors optimizer.pt state.pt universal"
}

@test "sizes are exact before any data is read, and the end can be read first" {
	slowfs "$LLAMA/ckpt" mirror
	mount_at mnt mirror
	for file in model.safetensors state.pt; do
		size=$(stat -c %s "mnt/export/$file")
		tail -c 1000 "mnt/export/$file" >end
		ckptfs cat "$LLAMA/ckpt" "export/$file" >whole
		equal "$size" "$(stat -c %s whole)"
		tail -c 1000 whole | cmp - end
	done
}

@test "a DCP source keeps its keys and its other items in dcp/" {
	source=$FIXTURES/dcp-app-state/ckpt
	mount_at mnt "$source"
	for path in export/dcp views/dim0=2/export/dcp; do
		mount_at again "mnt/$path"
		diff <(columns path saved_key <again/index.tsv) <(columns path saved_key <mnt/index.tsv)
		diff -r again/extra mnt/extra
		cmp again/param_groups.json mnt/param_groups.json
		ckptfs unmount again
	done
	cmp mnt/export/dcp/__1_0.distcp "$source/__1_0.distcp"
}

@test "other sources use model.* and optimizer.*, or the keys of --like" {
	mount_case "$ZERO2"
	equal "$(ckptfs ls mnt/export/dcp model/head.bias optim/head.bias/exp_avg | columns saved_key | xargs)" \
		"model.head.bias optimizer.state.head.bias.exp_avg"
	mount_at like "$ZERO2/ckpt" --like "$FIXTURES/dcp-app-state/ckpt"
	equal "$(ckptfs ls like/export/dcp model/head.bias optim/head.bias/exp_avg | columns saved_key | xargs)" \
		"app.model.head.bias app.optim.state.head.bias.exp_avg"
}

@test "the chunks of dcp/ follow the view's sharding, and flat becomes dim0" {
	chunks() {
		sqlite3 "$(ckptfs info --json "$1" | jq -r .index)" \
			"SELECT sizes FROM shards WHERE path = 'optim/embed.weight/exp_avg'" | sort -r | xargs
	}
	mount_case "$FIXTURES/deepspeed-zero3-subgroups"
	equal "$(chunks mnt/views/dim1=2/export/dcp)" "[37,7] [37,6]"
	equal "$(chunks mnt/views/flat=2/export/dcp)" "[19,13] [18,13]"
	equal "$(chunks mnt/export/dcp)" "[13,13] [13,13] [11,13]"
}

@test "weights=master,skip=optim*fp32 gives a plain optimizer's checkpoint" {
	mount_case "$ZERO2"
	mount_at again 'mnt/views/weights=master,skip=optim*fp32/export/state.pt'
	equal "$(listing again/optim/head.bias)" "exp_avg.npy exp_avg_sq.npy step.npy"
	cmp again/model/head.bias.bin mnt/optim/head.bias/fp32.bin
}

@test "hf/ takes its config from the checkpoint or from --hf-assets" {
	mount_case "$LLAMA"
	cmp mnt/export/hf/config.json "$LLAMA/ckpt/config.json"
	mkdir assets
	echo '{"model_type": "mine"}' >assets/config.json
	echo '{}' >assets/tokenizer.json
	cp "$LLAMA/ckpt/model-00001-of-00003.safetensors" assets/stale.safetensors
	mount_at second "$FSDP/ckpt" --hf-assets assets
	cmp second/export/hf/config.json assets/config.json
	cmp second/export/hf/tokenizer.json assets/tokenizer.json
	[[ ! -e second/export/hf/stale.safetensors ]]
}

@test "hf/ takes a model's own code and templates, and names what it leaves out or cannot vouch for" {
	mkdir -p assets/additional_chat_templates
	touch assets/{modeling_mine.py,source.spm,notes.txt,additional_chat_templates/tools.jinja}
	echo '<!DOCTYPE html>' >assets/config.json
	exits 0 ckptfs export --hf-assets assets "$FSDP/ckpt" export/hf out
	says 'leaves out notes\.txt' 'config\.json.*(page|HTML)'
	[[ -e out/modeling_mine.py && -e out/source.spm && -e out/additional_chat_templates/tools.jinja ]]
}

@test "--like says when the trainer groups its parameters otherwise" {
	forge '
model = {"w": T([2]), "b": T([2])}
state = training(model, model)
dcp("one", state)
state["optim"]["param_groups"] = [adamw_group(["w"], weight_decay=0.1), adamw_group(["b"])]
dcp("two", state)'
	exits 0 ckptfs export --like one two export/dcp out
	says 'puts b in another group'
	silent ckptfs export --like two two export/dcp alike
}

@test "universal/ names the frozen weights, and a written weight that its master hides" {
	mount_case "$ZERO2" --allow-overwrite
	cp mnt/model/head.bias.bin bias.bin
	cp bias.bin mnt/model/head.bias.bin
	exits 0 ckptfs export "$ZERO2/ckpt" export/universal out
	says 'no frozen weight' 'write optim/head.bias/fp32 too'
}

@test "only= and skip= take a folder" {
	equal "$(ckptfs cat "$FSDP/ckpt" views/only=model/index.tsv)" "$(ckptfs cat "$FSDP/ckpt" 'views/only=model*/index.tsv')"
	ckptfs export "$FSDP/ckpt" views/skip=optim/export/state.pt weights.pt
	equal "$(ckptfs cat weights.pt param_groups.json)" '[]'
}

@test "hf/ is cut in shards of at most 5 GB, with an index" {
	forge 'sparse_safetensors("big.safetensors", {f"w{n}": [500_000_000] for n in range(3)})'
	mount_at mnt big.safetensors
	equal "$(cd mnt/export/hf && echo *.safetensors)" "$(echo model-0000{1,2}-of-00002.safetensors)"
	silent find mnt/export/hf/ -size +5000000000c
	json_has mnt/export/hf/model.safetensors.index.json '.metadata.total_size == 6e9 and (.weight_map | length) == 3'
}

@test "what an export cannot hold is listed in problems.txt" {
	mount_case "$FIXTURES/dcp-dtypes-strides"
	cat mnt/export/model.safetensors >/dev/null
	problems_say 'as_complex128' safetensors
}

@test "exports are read-only" {
	mount_case "$FSDP" --allow-overwrite
	fails dd if=/dev/zero of=mnt/export/state.pt count=1
	fails rm -f mnt/export/state.pt
	fails touch mnt/export/dcp/new
}
