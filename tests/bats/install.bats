#!/usr/bin/env bats
# What `meson install` gives, and machines that lack FUSE.

load helpers

# Sets PREFIX to the installed copy, and puts its program first on PATH.
install_here() {
	exits 0 meson install -C "$CKPTFS_BUILD" --no-rebuild --destdir "$PWD/root"
	PREFIX=$(dirname "$(find "$PWD/root" -type d -name bin)")
	PATH=$PREFIX/bin:$PATH
}

commands() {
	"$PREFIX/bin/ckptfs" --help | sed -n 's/^  \([a-z]\{1,\}\) .*/\1/p' | sort
}

# options_of COMMAND: its own options, or with a second argument those of every command too.
options_of() {
	"$PREFIX/bin/ckptfs" "$1" --help | awk -v all="${2-}" '/^Options of every/ && !all { shared = 1 }
		/^  -/ && !shared { print $1 }' | sort
}

optimizers() {
	{ "$PREFIX/bin/ckptfs" ls --optimizer nonesuch "$FSDP/ckpt" 2>&1 || true; } | sed 's/.*use one of //; s/,//g' | sorted
}

sorted() {
	awk '{ for (i = 1; i <= NF; i++) print $i }' | sort -u
}

# part_of_manual HEADING: the text from that heading to the next.
part_of_manual() {
	sed 's/\\-/-/g' "$PREFIX/share/man/man1/ckptfs.1" | awk -v name="$1" '/^\.S[HS] / { inside = $2 == name } inside'
}

# The options that have an entry in the text on standard input.
entries() {
	awk 'before == ".TP" && $2 ~ /^-/ { print $2 } { before = $1 }' | sort
}

# in_bash WORD...: the matches for the last word.
in_bash() (
	# shellcheck source=src/packaging/ckptfs.bash
	source "$PREFIX/share/bash-completion/completions/ckptfs"
	trap - DEBUG ERR
	set +e
	COMP_WORDS=(ckptfs "$@") COMP_CWORD=$#
	_ckptfs ckptfs
	echo "${COMPREPLY[*]}" | sorted
)

# in_zsh LINE...: the matches for each, a line each.
in_zsh() {
	timeout "$PATIENCE" zsh -f "$ROOT/tests/packaging/complete.zsh" "$PREFIX/share/zsh/site-functions" "${@/#/ckptfs }" 3>&-
}

# Runs ckptfs where /dev has nothing but null.
without_fuse() {
	local as_root=-r WRAPPER
	((EUID != 0)) || as_root=
	mkdir -p dev
	# shellcheck disable=SC2016,SC2034 # The inner shell expands it, and ckptfs reads WRAPPER.
	WRAPPER=(unshare -m ${as_root:+"$as_root"} sh -c
		'touch dev/null && mount --bind /dev/null dev/null && mount --rbind dev /dev && exec "$@"' sh)
	ckptfs "$@"
}

@test "meson installs the program, the library, the man page, the completions and the mappings, and nothing else" {
	install_here
	equal "$(find "$PWD/root" ! -type d -printf '%p %m\n' | sed -E "s,^$PREFIX/,,; s,^lib[^/]*/([^/]*-linux-[^/]*/)?,lib/," | sort)" "bin/ckptfs 755
include/ckptfs.h 644
lib/libckptfs.so 777
lib/libckptfs.so.0 777
lib/libckptfs.so.0.1.0 755
lib/pkgconfig/ckptfs.pc 644
share/bash-completion/completions/ckptfs 644
$(find "$ROOT/src/mapping/maps" -type f -printf 'share/ckptfs/maps/%f 644\n' | sort)
share/man/man1/ckptfs.1 644
share/zsh/site-functions/_ckptfs 644"
}

@test "the installed program mounts when the helper of mount -t fuse.ckptfs and fstab calls it" {
	install_here
	CKPTFS=/sbin/mount.fuse3 ckptfs "$FSDP/ckpt" "$PWD/mnt" -t fuse.ckptfs -o "ro,nofail,_netdev,state=$PWD/state"
	equal "$(findmnt -no FSTYPE mnt)" fuse.ckptfs
	matches mnt "$FSDP/expected.tsv"
	compgen -G 'state/*/index.sqlite'
}

@test "the man page is well formed, and has just the commands and options of --help" {
	install_here
	silent mandoc -Tlint -Wwarning "$PREFIX/share/man/man1/ckptfs.1"
	equal "$(awk '$1 == ".SS" { print $2 }' "$PREFIX/share/man/man1/ckptfs.1" | sort)" "$(commands)"
	for command in $(commands); do
		equal "$command: $(part_of_manual "$command" | entries)" "$command: $(options_of "$command")"
	done
	equal "$(part_of_manual OPTIONS | entries)" "$(options_of revert all | grep -vx -e --last)"
	exits 0 part_of_manual OPTIONS
	for name in $(optimizers); do
		says "\<$name\>"
	done
}

@test "bash completes every command and option" {
	install_here
	equal "$(in_bash '')" "$(commands)"
	for command in $(commands); do
		equal "$(in_bash "$command" -)" "$(echo --help "$(options_of "$command" all)" | sorted)"
	done
}

@test "bash completes values and operands" {
	install_here
	ln -s "$LLAMA/ckpt" ckpt
	echo dim0=2 >file
	equal "$(in_bash help ex)" export
	equal "$(in_bash ls --form s)" safetensors
	equal "$(in_bash ls --form = s)" safetensors
	equal "$(in_bash prime --optimizer '')" "$(optimizers)"
	equal "$(in_bash stats --sort '')" "$(ckptfs stats "$FSDP/ckpt" | sed -n 1p | sorted)"
	equal "$(in_bash export --link --state dir ckpt export/h)" export/hf
	equal "$(in_bash cat --view = tp = file ckpt --threads = 2 ind)" index.tsv
	silent in_bash cat --view tp = ind
	silent in_bash export ckpt export/hf ind
	silent in_bash ls ckpt -- --
	mount_case "$FSDP"
	equal "$(in_bash unmount "$PWD/")" "$PWD/mnt"
}

@test "both shells offer tensors, view terms, and only the exports that exist" {
	install_here
	mkdir run
	ln -s "$FSDP/ckpt" run/step-1
	ln -s "$UNPRIMED/ckpt" run/step-2
	exports=$(ckptfs ls --tree run/step-1 export 2>/dev/null | columns name | sed s,^,export/, | sorted)
	[[ $exports == *state.pt* && $exports != *resume* ]]
	equal "$(in_bash export run/step-1 export/)" "$exports"
	equal "$(in_bash export --like run/step-1 run/step-1 export/r)" export/resume
	equal "$(in_bash stats run/step-1 model/norm.bias model/gate.w)" model/gate.weight
	equal "$(in_bash timeline run model/aux_head.b)" model/aux_head.bias
	equal "$(in_bash cat run/step-1 model/gate.w)" model/gate.weight.npy
	equal "$(in_bash cat run/step-1 views/dt)" views/dtype=
	equal "$(in_bash cat run/step-1 views/dim0 = 2/ra | xargs)" "2/rank0/ 2/rank1/"
	equal "$(in_bash ls --as dim0 = 2,we)" 2,weights=master
	equal "$(in_bash ls --as = on)" only=
	equal "$(in_bash diff --sort r) $(in_bash stats --by l) $(in_bash help v)" "rel_l2 layer views"
	in_zsh 'export run/step-1 export/' 'timeline run model/aux_head.b' 'ls --as dim0=2,we' 'ls --as=on' 'diff --sort r' >found
	equal "$(sed -n 1p found | sorted)" "$exports"
	equal "$(sed 1d found | while read -r line; do sorted <<<"$line"; done | xargs)" \
		"model/aux_head.bias dim0=2,weights=master only= rel_l2"
}

@test "zsh completes every command and option" {
	install_here
	mapfile -t names < <(commands)
	in_zsh '' "${names[@]/%/ -}" >found
	equal "$(sed -n 1p found | sorted)" "$(commands)"
	for at in "${!names[@]}"; do
		equal "${names[at]}: $(sed -n "$((at + 2))p" found | sorted)" "${names[at]}: $(options_of "${names[at]}" all)"
	done
}

@test "zsh completes values and operands" {
	install_here
	touch model.pt
	ln -s "$FSDP/ckpt" ckpt
	in_zsh 'ls --form=s' 'cat --state dir ckpt ind' 'info mod' 'mount ckpt mn' 'prime --optimizer ' >found
	equal "$(head -n 4 found | while read -r line; do sorted <<<"$line"; done | xargs)" "safetensors index.tsv model.pt mnt"
	equal "$(sed -n 5p found | sorted)" "$(optimizers)"
}

@test "without /dev/fuse, mount says what to do and the other commands work" {
	refused without_fuse mount "$FSDP/ckpt" mnt
	says 'no /dev/fuse' 'modprobe fuse' '--device /dev/fuse' 'ckptfs export'
	mkdir out
	without_fuse export --form bin "$FSDP/ckpt" model out/model
	without_fuse export --form bin "$FSDP/ckpt" optim out/optim
	has_values out "$FSDP/expected.tsv"
	without_fuse cat "$FSDP/ckpt" model/norm.bias.bin | cmp - out/model/norm.bias.bin
	without_fuse diff "$FSDP/ckpt" "$FSDP/ckpt"
	for command in info ls stats check sum prime status revert; do
		without_fuse "$command" "$UNPRIMED/ckpt"
	done
}
