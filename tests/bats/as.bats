#!/usr/bin/env bats
# Views and folders without a mount: --as, ls --tree, and why an export is absent.

load helpers

@test "ls --as lists what the view's index.tsv does" {
	local spec='weights=master,skip=optim*fp32,dtype=float16,rename=blocks.:layers.'
	ckptfs ls --as "$spec" "$ZERO2/ckpt" >listed
	equal "$(cat listed)" "$(ckptfs cat "$ZERO2/ckpt" "views/$spec/index.tsv")"
	grep -q '^model/layers\..*float16' listed
	equal "$(ckptfs ls --as "$spec" "$ZERO2/ckpt" 'model/layers.0.*' | columns dtype | sort -u)" float16
	refused ckptfs ls --as "$spec" "$ZERO2/ckpt" 'model/blocks.0.*'
}

@test "--as takes a glob with a slash, and a view from a file" {
	equal "$(ckptfs ls --as 'only=model/norm*' "$ZERO2/ckpt" | columns path | cut -d. -f1 | sort -u)" model/norm
	echo dtype=float64 >wide.txt
	equal "$(ckptfs ls --view wide=wide.txt --as @wide "$ZERO2/ckpt" model | columns dtype | grep float | sort -u)" float64
}

@test "stats and sum work on the view's values, not on the saved ones" {
	forge 'safetensors("a.safetensors", {"w": T([2], [1.001, 70000])})'
	equal "$(ckptfs stats a.safetensors | row model/w dtype inf)" "float32 0"
	ckptfs sum a.safetensors >saved
	equal "$(ckptfs stats --as dtype=float16 a.safetensors | row model/w dtype inf max)" "float16 1 1.0009765625"
	ckptfs sum --as dtype=float16,rename=w:v a.safetensors >viewed
	mount_at mnt a.safetensors
	(cd mnt/views/dtype=float16,rename=w:v && xxh128sum -c --quiet "$OLDPWD/viewed")
	equal "$(ckptfs sum a.safetensors)" "$(cat saved)"
}

@test "diff --as sees both checkpoints through the view" {
	forge 'safetensors("a.safetensors", {"w": T([2], [1, 2]), "x": T([1])})
safetensors("b.safetensors", {"w": T([2], [1.0001, 2])})'
	exits 1 ckptfs diff --as skip=model/x {a,b}.safetensors
	exits 1 ckptfs diff --as dtype=bfloat16 {a,b}.safetensors
	exits 0 ckptfs diff --as dtype=bfloat16,skip=model/x {a,b}.safetensors
}

@test "a bad spec is refused, and a term that matches nothing is reported" {
	refused ckptfs stats --as dtpye=float16 "$ZERO2/ckpt"
	says '--as' 'the nearest is dtype'
	exits 0 ckptfs ls --as rename=lyers.:blocks. "$ZERO2/ckpt"
	says 'rename=lyers.:blocks. matches nothing'
	exits 0 ckptfs export "$ZERO2/ckpt" views/rename=lyers.:blocks./export/model.safetensors out.safetensors
	says 'matches nothing'
	exits 0 ckptfs ls --as rename=blocks.:layers. "$ZERO2/ckpt"
	never_says 'matches nothing'
}

@test "ls --tree lists each folder as the mount does" {
	mount_case "$UNPRIMED"
	local folder
	for folder in . model optim optim/layers.0.w1.weight views export export/dcp export/universal views/dim0=3 \
		views/dim0=3/rank2/model views/saved/rank1/optim; do
		equal "$(ckptfs ls --tree "$UNPRIMED/ckpt" "$folder" 2>/dev/null | columns name type bytes | sort)" \
			"$(find "mnt/$folder/" -mindepth 1 -maxdepth 1 -printf '%f %y %s\n' |
				sed -E 's/ f / file /; s/ d [0-9]+$/ folder /; s/ l [0-9]+$/ link /' | sort)"
	done
	equal "$(ckptfs ls --tree "$UNPRIMED/ckpt" | columns name)" "$(ckptfs ls --tree "$UNPRIMED/ckpt" . | columns name)"
	equal "$(ckptfs ls --tree --as dim0=3 "$UNPRIMED/ckpt" rank2 | columns name | xargs)" "index.tsv model optim"
	ckptfs ls --tree --json "$UNPRIMED/ckpt" export/state.pt >one.json
	json_has one.json ". == [{name: \"state.pt\", type: \"file\", bytes: $(stat -c %s mnt/export/state.pt)}]"
	refused ckptfs ls --tree "$UNPRIMED/ckpt" modle
	says 'the nearest is model'
}

@test "ls --tree lists a run's steps and what is in them" {
	forge 'safetensors("run/step-2/model.safetensors", {"w": T([1])}); safetensors("run/step-10/model.safetensors", {"v": T([1])})'
	equal "$(ckptfs ls --tree run | columns name type | xargs)" "step-2 folder step-10 folder"
	equal "$(ckptfs ls --tree run step-10/model | columns name)" v.npy
}

@test "an absent export says why, on the command line and in a mount" {
	refused ckptfs export "$LLAMA/ckpt" export/optimizer.pt out.pt
	says 'export/optimizer.pt: is absent' 'has no optimizer' 'ckptfs prime'
	refused ckptfs cat "$ZERO2/ckpt" views/only=optim/export/model.safetensors
	says 'the view leaves out every weight'
	refused ckptfs cat "$ZERO2/ckpt" 'views/skip=*norm*/export/optimizer.pt'
	says 'keyed by position'
	exits 0 ckptfs ls --tree "$LLAMA/ckpt" export
	says 'universal is absent' 'optim.safetensors is absent'
	mount_case "$LLAMA"
	[ ! -e mnt/export/universal ]
	problems_say 'export/universal: is absent'
}

@test "info, export and diff say when values come from the overlay" {
	exits 0 ckptfs info "$UNPRIMED/ckpt"
	never_says 'from the overlay'
	ckptfs prime "$UNPRIMED/ckpt" model/aux_head.bias
	exits 0 ckptfs info "$UNPRIMED/ckpt"
	says '3 values come from the overlay' '--no-overlay'
	ckptfs info --json "$UNPRIMED/ckpt" >info.json
	json_has info.json '.overlay_changes == 3'
	exits 0 ckptfs export "$UNPRIMED/ckpt" export/state.pt state.pt
	says 'from the overlay'
	exits 0 ckptfs diff "$UNPRIMED/ckpt" "$UNPRIMED/ckpt"
	says 'from the overlay'
	exits 0 ckptfs export --no-overlay "$UNPRIMED/ckpt" export/state.pt saved.pt
	never_says 'from the overlay'
}
