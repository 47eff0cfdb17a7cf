#!/usr/bin/env bats
# The four forms of a tensor.

load helpers

@test "every form of every dtype holds the values, read or mapped" {
	mount_case "$FIXTURES/dcp-dtypes-strides"
	python3 "$TOOLS/read_forms.py" mnt "$FIXTURES/dcp-dtypes-strides/expected.tsv"
}

@test "--form picks the listed form, and the others still open" {
	for form in bin safetensors pt npy; do
		mount_at "$form" "$FSDP/ckpt" --form "$form"
		equal "$(listing "$form/optim/norm.bias")" "exp_avg.$form exp_avg_sq.$form step.$form"
		cmp "$form/model/gate.weight.pt" bin/model/gate.weight.pt
	done
	refused mount_at mnt "$FSDP/ckpt" --form csv
	says csv npy
}

@test "a tensor that the chosen form cannot hold is listed as .bin" {
	mount_case "$FIXTURES/dcp-dtypes-strides" --form safetensors
	equal "$(cd mnt/model && echo zoo.as_complex*)" "zoo.as_complex128.bin zoo.as_complex64.safetensors"
}

@test "a file's bytes do not depend on the format or the sharding" {
	forge '
dcp("rows", {"model": {"w": T([7, 5], ways=3)}})
dcp("columns", {"model": {"w": T([7, 5], ways=4, axis=1)}})
torch_save("whole.pt", {"w": T([7, 5])})
safetensors("whole.safetensors", {"w": T([7, 5])})'
	mount_at mnt rows
	equal "$(floats mnt/model/w.bin)" "$(seq -s' ' 0 34)"
	for source in columns whole.pt whole.safetensors; do
		for form in npy bin safetensors pt; do
			ckptfs cat "$source" "model/w.$form" | cmp - "mnt/model/w.$form"
		done
	done
}

@test "any byte range reads right, with and without direct I/O" {
	forge 'w = T([300, 1100], seed=1, ways=7, axis=1); dcp("ckpt", {"model": {"w": w}}); raw("w.bin", w)'
	for option in --direct-io --no-direct-io --no-readahead; do
		mount_at "mnt$option" ckpt "$option"
		for range in 0:1 3:5 4399:3 4095:4098 131071:700001 1319999:50 1320000:1; do
			part=("skip=${range%:*}" "count=${range#*:}" "iflag=skip_bytes,count_bytes" bs=1M status=none)
			cmp <(dd if="mnt$option/model/w.bin" "${part[@]}") <(dd if=w.bin "${part[@]}")
		done
		cmp "mnt$option/model/w.bin" w.bin
	done
}

@test "a tensor past 4 GiB has the right size and the right last bytes in every form" {
	forge 'sparse_safetensors("big.safetensors", {"w": [5, 1 << 28]}, ending=b"the end")'
	mount_at mnt big.safetensors
	equal "$(stat -c %s mnt/model/w.bin)" $((5 << 30))
	for file in model/w.{bin,npy,safetensors} export/model.safetensors views/dim1=3/rank2/model/w.bin; do
		equal "$(tail -c 7 "mnt/$file")" "the end"
	done
	for file in model/w.pt export/state.pt; do
		exits 0 unzip -l "mnt/$file"
		says "^ *$((5 << 30)) .*data/0"
		equal "$(ckptfs ls "mnt/$file" | columns bytes)" $((5 << 30))
	done
}
