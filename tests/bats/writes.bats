#!/usr/bin/env bats
# Writing through the mount, with each common tool.

load helpers

STATE=optim/aux_head.weight/exp_avg

setup() {
	common_setup
	# Two values for $STATE, which is [5,6].
	printf '\x00\x00\x80\x3f%.0s' {1..30} >ones.bin
	printf '\x00\x00\x00\x40%.0s' {1..30} >twos.bin
	mount_case "$UNPRIMED"
}

origins() {
	grep -F "optim/$1/" mnt/index.tsv | cut -f6 | xargs
}

# holds FILE: the state has that value, and its siblings are primed.
holds() {
	cmp "mnt/$STATE.bin" "$1"
	equal "$(origins aux_head.weight)" "written primed primed"
	equal "$(listing mnt/optim/aux_head.weight)" "exp_avg.npy exp_avg_sq.npy step.npy"
}

# Makes value.<form> for each form, all of one value.
forge_forms() {
	forge '
value = T([5, 6], start=1)
raw("value.bin", value), npy("value.npy", value), torch_save("value.pt", value)
safetensors("value.safetensors", {"aux_head.weight.exp_avg": value})'
}

remount() {
	ckptfs unmount mnt
	mount_case "$UNPRIMED" "$@"
}

@test "find -empty shows the parameters without state, and reading never primes" {
	fails cat "mnt/$STATE.npy"
	cat mnt/export/state.pt >/dev/null
	equal "$(find mnt/optim -empty -printf '%f\n' | sort | xargs)" "aux_head.bias aux_head.weight tok_embeddings.weight"
}

@test "touch primes, on the folder or on a state's file" {
	touch mnt/optim/aux_head.weight mnt/optim/aux_head.bias/exp_avg.npy
	equal "$(origins aux_head.weight) $(origins aux_head.bias)" "primed primed primed primed primed primed"
	equal "$(origins tok_embeddings.weight)" "missing missing missing"
	equal "$(floats mnt/optim/aux_head.bias/exp_avg.bin)" "0 0 0 0 0"
	equal "$(xattr origin "mnt/$STATE.npy")" primed
}

@test "create and close alone never prime" {
	: >"mnt/$STATE.bin"
	equal "$(origins aux_head.weight)" "missing missing missing"
	wait_until test ! -e "mnt/$STATE.bin"
}

@test "touch changes no value" {
	cp ones.bin "mnt/$STATE.bin"
	touch "mnt/$STATE.npy" mnt/optim/aux_head.weight mnt/optim/gate.weight
	holds ones.bin
	has_values mnt "$UNPRIMED/expected.tsv"
}

@test "mkdir primes a parameter that is in no group" {
	mkdir mnt/optim/freqs
	equal "$(row optim/freqs/exp_avg shape origin <mnt/index.tsv)" "[5,2] primed"
	json_has mnt/param_groups.json 'any(.[].params[]; . == "freqs")'
	fails mkdir mnt/optim/nothing
	problems_say nothing
}

writes_with() {
	local target=mnt/$STATE.bin value
	mount_case "$UNPRIMED"
	# The first write creates the file, and the second replaces it.
	for value in "$SCRATCH"/work/{ones,twos}.bin; do
		cp "$value" source.bin
		case $1 in
		dd) dd if=source.bin of="$target" bs=7 ;;
		dd-fsync) dd if=source.bin of="$target" conv=fsync ;;
		redirection) cat source.bin >"$target" ;;
		tee) tee "$target" <source.bin >/dev/null ;;
		rename) cp source.bin "${target%/*}/.tmp1234" && mv "${target%/*}/.tmp1234" "$target" ;;
		*) $1 source.bin "$target" ;;
		esac
		holds "$value"
	done
	silent cat mnt/problems.txt
}

@test "each writer primes the parameter and sets the value" {
	for_each writes_with cp 'cp -p' 'cp -a' 'cp --sparse=always' mv 'rsync -I' 'rsync -aI' 'rsync -I --inplace' \
		dd dd-fsync redirection tee rename
}

@test "a value may come in any form" {
	forge_forms
	for form in npy safetensors pt; do
		cp "value.$form" "mnt/$STATE.$form"
		holds value.bin
		cp ones.bin "mnt/$STATE.bin"
	done
}

@test "a .npy may be in Fortran order, big-endian or float64" {
	forge '
raw("value.bin", T([5, 6]))
npy("fortran.npy", T([5, 6]), fortran=True)
npy("big.npy", T([5, 6]), order=">")
npy("double.npy", T([5, 6], dtype="float64"))
npy("step.npy", T([], [12], "int64"))'
	for kind in fortran big double; do
		cp ones.bin "mnt/$STATE.bin"
		cp $kind.npy "mnt/$STATE.npy"
		holds value.bin
	done
	cp step.npy mnt/optim/aux_head.weight/step.npy
	equal "$(floats mnt/optim/aux_head.weight/step.bin)" 12
}

@test "a saved state can be copied within the mount, with its attributes" {
	cp -a mnt/optim/output.weight/exp_avg.npy mnt/optim/tok_embeddings.weight/
	cmp mnt/optim/{output,tok_embeddings}.weight/exp_avg.bin
}

@test "a write without truncation patches the present value" {
	cp ones.bin "mnt/$STATE.bin"
	dd if=twos.bin of="mnt/$STATE.bin" bs=4 seek=2 count=1 conv=notrunc
	equal "$(head -c 16 "mnt/$STATE.bin" | floats)" "1 1 2 1"
}

@test "a tensor cannot be renamed, and problems.txt says so" {
	cp ones.bin "mnt/$STATE.bin"
	fails mv "mnt/$STATE.bin" mnt/optim/aux_head.weight/exp_avg_sq.bin
	problems_say 'cannot be renamed'
	holds ones.bin
}

@test "a rename commits while the file is still open" {
	exec 5>mnt/optim/aux_head.weight/.tmpAbCdEf
	cat ones.bin >&5
	mv mnt/optim/aux_head.weight/.tmpAbCdEf "mnt/$STATE.bin"
	ckptfs cat "$UNPRIMED/ckpt" "$STATE.bin" | cmp - ones.bin
	exec 5>&-
	holds ones.bin
}

@test "a write shows at once in other forms, views, exports and cached pages" {
	remount --no-direct-io
	files=("$STATE".{bin,npy,pt} "views/dim1=2/rank1/$STATE.npy" "views/dtype=float16/$STATE.bin" index.tsv
		export/{optim.safetensors,state.pt,dcp/.metadata})
	cat mnt/export/state.pt >/dev/null
	[[ ! -e mnt/${files[3]} ]]
	for value in ones twos; do
		cp $value.bin "mnt/$STATE.bin"
		(cd mnt && cat "${files[@]}") >seen
		for file in "${files[@]}"; do
			ckptfs cat "$UNPRIMED/ckpt" "$file"
		done | cmp - seen
		tail -c 120 "mnt/$STATE.npy" | cmp - $value.bin
		equal "$(xattr xxh128 "mnt/$STATE.npy")" "$(xxh128sum <$value.bin | cut -c-32)"
		ckptfs cat mnt/export/dcp "$STATE.bin" | cmp - $value.bin
	done
}

@test "a descriptor keeps the value that it was opened on, and a new one reads the new value" {
	remount --no-direct-io
	cp ones.bin "mnt/$STATE.bin"
	exec 5<"mnt/$STATE.npy"
	dd bs=4 count=1 status=none <&5 >/dev/null
	cp twos.bin "mnt/$STATE.bin"
	tail -c 120 "mnt/$STATE.npy" | cmp - twos.bin
	tail -c 120 <&5 | cmp - ones.bin
	exec 5<&-
}

@test "a rank's write patches its part, and the last write wins" {
	head -c 48 ones.bin >"mnt/views/dim0=3/rank1/$STATE.bin"
	equal "$(origins aux_head.weight)" "partial primed primed"
	head -c 40 twos.bin >"mnt/views/dim1=3/rank0/$STATE.bin"
	equal "$(floats "mnt/$STATE.bin")" "2 2 0 0 0 0 2 2 0 0 0 0 2 2 1 1 1 1 2 2 1 1 1 1 2 2 0 0 0 0"
}

@test "all ranks write their parts at the same time" {
	forge '
raw("value.bin", T([5, 6]))
for rank in range(6): npy(f"{rank}.npy", T([5, 6]).box([0, rank], [5, 1]))'
	pids=()
	for rank in {0..5}; do
		cp "$rank.npy" "mnt/views/dim1=6/rank$rank/$STATE.npy" 3>&- &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do
		wait "$pid"
	done
	holds value.bin
}

@test "a flat part's padding must be zero" {
	head -c 32 ones.bin >part.bin
	fails cp part.bin "mnt/views/flat=4/rank3/$STATE.bin"
	problems_say padding
	overwrite part.bin 24 '\0\0\0\0\0\0\0\0'
	cp part.bin "mnt/views/flat=4/rank3/$STATE.bin"
	equal "$(tail -c 32 "mnt/$STATE.bin" | floats)" "0 0 1 1 1 1 1 1"
}

@test "param_groups.json takes changed options and new groups" {
	jq '.[0].lr = 0.125 | . + [.[0] | .params = ["freqs"] | .amsgrad = true]' mnt/param_groups.json >groups.json
	add_bom_and_crlf groups.json
	cp groups.json mnt/param_groups.json
	touch mnt/optim/freqs
	equal "$(listing mnt/optim/freqs)" "exp_avg.npy exp_avg_sq.npy max_exp_avg_sq.npy step.npy"
	for export in state.pt dcp; do
		equal "$(ckptfs cat "mnt/export/$export" param_groups.json | jq -c '[.[0].lr, .[-1].params]')" '[0.125,["freqs"]]'
	done
}

@test "a bad param_groups.json is refused, and the earlier one stays" {
	cp mnt/param_groups.json before.json
	echo '[{"lr": ' >cut.json
	jq '.[0].params += ["nothing"]' before.json >unknown.json
	jq '. + [.[0]]' before.json >twice.json
	jq '.[0].lr = "3e-4"' before.json >text.json
	for file in text cut unknown twice; do
		fails cp $file.json mnt/param_groups.json
		wait_until cmp -s mnt/param_groups.json before.json
	done
	problems_say param_groups.json nothing
}

@test "rm and rmdir drop what was written or primed, and nothing else" {
	cp ones.bin "mnt/$STATE.bin"
	rm "mnt/$STATE.npy"
	[[ $(origins aux_head.weight) != *written* ]]
	touch mnt/optim/aux_head.weight
	rmdir mnt/optim/aux_head.weight
	equal "$(origins aux_head.weight)" "missing missing missing"
	touch mnt/optim/aux_head.weight
	rm -r mnt/optim/aux_head.weight
	equal "$(origins aux_head.weight)" "missing missing missing"
	fails rm -f mnt/optim/gate.weight/exp_avg.npy
	fails rm -rf mnt/model
	matches mnt "$UNPRIMED/expected.tsv"
}

@test "a wrong shape, dtype or length is refused, and the earlier value stays" {
	forge '
npy("shape.npy", T([6, 5])), npy("dtype.npy", T([5, 6], dtype="int32")), npy("cut.npy", T([5, 6]))
raw("short.bin", T([29])), raw("long.bin", T([31]))
torch_save("dict.pt", {"a": T([5, 6]), "b": T([5, 6])})
safetensors("two.safetensors", {"a": T([5, 6]), "b": T([5, 6])})'
	truncate -s -4 cut.npy
	seq 100 >text.npy
	cp ones.bin "mnt/$STATE.bin"
	for file in shape.npy dtype.npy cut.npy text.npy short.bin long.bin dict.pt two.safetensors; do
		fails cp $file "mnt/$STATE.${file#*.}"
		holds ones.bin
	done
	problems_say "$STATE" '\[6, ?5\]' int32 '116|120'
}

@test "a refused first write primes nothing" {
	head -c 100 ones.bin >short.bin
	fails cp short.bin "mnt/$STATE.bin"
	fails rsync short.bin "mnt/$STATE.bin"
	equal "$(origins aux_head.weight)" "missing missing missing"
}

@test "a state that the optimizer does not have is refused" {
	fails cp ones.bin mnt/optim/aux_head.weight/exp_avgg.bin
	problems_say exp_avgg
	equal "$(origins aux_head.weight)" "missing missing missing"
}

@test "a writer that is killed half-way leaves the earlier value" {
	cp ones.bin "mnt/$STATE.bin"
	forge "
import os
file = open('mnt/$STATE.bin', 'wb', buffering=0)
file.write(bytes(60))
os.kill(os.getpid(), 9)" || true
	holds ones.bin
	wait_until grep -q "$STATE" mnt/problems.txt
}

@test "saved tensors are read-only without --allow-overwrite" {
	head -c 24 ones.bin >six.bin
	for path in model/norm.bias optim/norm.bias/exp_avg; do
		fails cp six.bin "mnt/$path.bin"
		fails rsync -I six.bin "mnt/$path.bin"
		fails truncate -s 0 "mnt/$path.bin"
	done
	has_values mnt "$UNPRIMED/expected.tsv"
}

@test "--allow-overwrite changes one name, not its tie, and rm brings the saved value back" {
	remount --allow-overwrite
	head -c 312 /dev/zero >mnt/model/output.weight.bin
	equal "$(distinct mnt/model/output.weight.bin) $(xattr origin mnt/model/output.weight.npy)" "0 written"
	has_values mnt <(grep -v ^model/output.weight "$UNPRIMED/expected.tsv")
	rm mnt/model/output.weight.npy
	matches mnt "$UNPRIMED/expected.tsv"
}

@test "a model/ file that stands for a master is that master" {
	mount_at zero3 "$FIXTURES/deepspeed-zero3-subgroups/ckpt" --allow-overwrite
	head -c 52 twos.bin >zero3/model/norm.bias.bin
	equal "$(distinct zero3/optim/norm.bias/fp32.bin)" 2
}

@test "-o ro, and views that change values or names, refuse every write" {
	for view in dtype=float32 weights=master rename=gate:door; do
		fails cp ones.bin "mnt/views/$view/$STATE.bin"
		fails touch "mnt/views/$view/optim/aux_head.weight"
	done
	remount -o ro
	fails cp ones.bin "mnt/$STATE.bin"
	says Read-only
	fails touch mnt/optim/aux_head.weight
	equal "$(origins aux_head.weight)" "missing missing missing"
}
