#!/usr/bin/env bats
# libckptfs, through tests/tools/use_library.c and the manual's example.

load helpers

use() {
	timeout -k 5 "$PATIENCE" "$CKPTFS_BUILD/tests/use-library" "$@"
}

# rows_of CKPT VIEW [OPTION...]: the rows of an expected.tsv, for every tensor.
rows_of() {
	use tensors "$1" "$2" tensor "${@:3}" >listed
	paste <(cut -f1-3 listed) <(cut -f4 listed | xargs sha256sum | cut -c-64) | sort
}

reads_as_expected() {
	local options=()
	[[ ! -e $1/param-names.txt ]] || options=("names=$1/param-names.txt")
	rows_of "$1/ckpt" '' "${options[@]}" >found
	silent comm -23 <(sort "$1/expected.tsv") found
}

@test "it reads the values that the frameworks held" {
	for_each reads_as_expected "$FSDP" "$ZERO2" "$FIXTURES"/{dcp-dtypes-strides,dcp-zstd,safetensors-hf-trainer}
}

@test "boxes with steps go to strided memory, and touch nothing between their elements" {
	for name in dcp-fsdp2-tp dcp-dtypes-strides deepspeed-zero3-subgroups; do
		for folder in model views/dtype=float16,dim0=3/rank2/model views/flat=5/rank{1,4}/model views/saved/rank1/model; do
			exits 0 use boxes "$FIXTURES/$name/ckpt" '' "$folder"
			says '^[1-9][0-9]* tensors'
		done
	done
}

@test "a box that does not fit is refused" {
	exits 0 use misuse "$FSDP/ckpt" '' model/layers.0.w1.weight
	says 'has no tensor' 'no memory to go to' 'start -1, .* do not fit axis 0 of the shape \[' 'stride 0 of axis 0'
}

@test "children that are forked among busy threads can read" {
	[[ -z ${CKPTFS_SANITIZED-} ]] || skip "a sanitizer's own locks do not survive a fork"
	silent use forks "$FSDP/ckpt" '' model
	silent use forks "$FIXTURES/dcp-zstd/ckpt" dtype=bfloat16 model threads=4
}

@test "a file has the bytes that cat gives" {
	use file "$FSDP/ckpt" '' export/state.pt | cmp - <(ckptfs cat "$FSDP/ckpt" export/state.pt)
	use file "$FSDP/ckpt" dtype=bfloat16 index.tsv | cmp - <(ckptfs cat "$FSDP/ckpt" views/dtype=bfloat16/index.tsv)
}

@test "prime gives what the command would store, and stores nothing" {
	rows_of "$UNPRIMED/ckpt" '' prime >in-memory
	use file "$UNPRIMED/ckpt" '' export/optimizer.pt prime >optimizer.pt
	grep -q optim/aux_head.bias/exp_avg in-memory
	[ ! -e "$XDG_DATA_HOME" ]
	exits 0 ckptfs prime "$UNPRIMED/ckpt"
	rows_of "$UNPRIMED/ckpt" '' | diff - in-memory
	ckptfs cat "$UNPRIMED/ckpt" export/optimizer.pt | cmp - optimizer.pt
}

@test "failures come back as the program's messages" {
	mkdir empty
	equal "ckptfs: $(use file empty '' index.tsv 2>&1)" "$(ckptfs ls empty 2>&1)"
	equal "ckptfs: $(use file "$FSDP/ckpt" '' index.csv 2>&1)" "$(ckptfs cat "$FSDP/ckpt" index.csv 2>&1)"
	exits 2 use file "$FSDP/ckpt" '' index.tsv no-overlai
	says "the nearest is 'no-overlay'"
	exits 2 use file "$FSDP/ckpt" '' index.tsv names
	says 'names=FILE'
	exits 2 use file "$FIXTURES/xla-manager/ckpt" '' index.tsv
	says 'is a run of 2 checkpoints'
	copy_case "$FSDP"
	rm ckpt/__1_0.distcp
	exits 2 use tensors ckpt '' tensor
	says '__1_0.distcp: is missing'
}

@test "the manual's example builds with pkg-config, against a library that shows only its own names" {
	exits 0 meson install -C "$CKPTFS_BUILD" --no-rebuild --destdir "$PWD/root"
	folder=$(dirname "$(find "$PWD/root" -name libckptfs.so)")
	exits 0 readelf -d "$folder/libckptfs.so"
	says 'soname: \[libckptfs.so.0\]'
	equal "$(nm -D --defined-only "$folder/libckptfs.so" | cut -d' ' -f3 | grep -v ^ckptfs_)" CKPTFS_0
	awk '$0 == "```" { inside = 0 } inside { print } $0 == "```c" { inside = 1 }' "$ROOT/docs/library.md" >corner.c
	read -ra flags < <(PKG_CONFIG_SYSROOT_DIR=$PWD/root PKG_CONFIG_PATH=$folder/pkgconfig pkg-config --cflags --libs ckptfs)
	case ${CKPTFS_SANITIZED-} in
	asan) flags+=('-fsanitize=address,undefined') ;;
	tsan) flags+=(-fsanitize=thread) ;;
	esac
	cc -std=c99 -Wall -Wextra -pedantic -Werror corner.c "${flags[@]}" -o corner
	ckptfs cat "$FSDP/ckpt" model/layers.0.w1.weight.bin >weight.bin
	expected=$(python3 -c "import array; a = array.array('f', open('weight.bin', 'rb').read())
print('%g %g\n%g %g' % (a[6], a[7], a[12], a[13]))")
	equal "$(LD_LIBRARY_PATH=$folder ./corner "$FSDP/ckpt" model/layers.0.w1.weight)" "$expected"
}
