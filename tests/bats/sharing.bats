#!/usr/bin/env bats
# Other users can read no more through a mount with allow_other, or in an export, than they could without it.

load helpers

STRANGER=65534

setup() {
	common_setup
	((EUID == 0)) || skip "only root can act as other users"
	umask 022
	chmod 755 "$SCRATCH"
	forge 'safetensors("ckpt/model.safetensors", {"w": T([4])})'
	echo '{}' >ckpt/config.json
}

# reader GROUP FILE: a stranger who is in that group reads the file.
reader() {
	setpriv --reuid $STRANGER --regid "$1" --clear-groups cat "$2" >/dev/null
}

# who_reads FILE: which of a member of the daemon's group and an outsider can read it.
who_reads() {
	local who=()
	! reader "$(id -g)" "$1" 2>/dev/null || who+=(member)
	! reader $STRANGER "$1" 2>/dev/null || who+=(outsider)
	echo "${who[*]:-nobody}"
}

# shares_with WHO [DIRECTLY]: exactly WHO can read a new mount or export. The same can read the checkpoint, unless DIRECTLY differs.
shares_with() {
	equal "$(who_reads ckpt/model.safetensors)" "${2:-$1}"
	mount_at mnt ckpt -o allow_other
	equal "$(who_reads mnt/model/w.npy), $(who_reads mnt/index.tsv)" "$1, $1"
	ckptfs unmount mnt
	ckptfs export ckpt export/state.pt out.pt
	ckptfs export ckpt export/dcp out
	ckptfs export --part 0/1 ckpt export/hf parts
	equal "$(who_reads out.pt), $(who_reads out/.metadata), $(who_reads parts/config.json)" "$1, $1, $1"
	rm -r out.pt out parts
}

# set_acl PATH GROUP OTHERS TAG ID PERMISSION: the tag of the one named entry is 2 for a user, and 8 for a group.
set_acl() {
	python3 -c '
import os, struct, sys
group, others, tag, who, permission = map(int, sys.argv[2:])
entries = sorted([(1, 7, -1), (4, group, -1), (0x10, 5, -1), (0x20, others, -1), (tag, permission, who)])
value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr(sys.argv[1], "system.posix_acl_access", value)' "$@" || skip "this file system has no ACLs"
}

@test "the modes of the files and of the folders above them count" {
	shares_with "member outsider"
	chmod 640 ckpt/model.safetensors
	shares_with member
	chgrp $STRANGER ckpt/model.safetensors
	shares_with nobody outsider
	chmod 604 ckpt/model.safetensors
	shares_with nobody member
	chmod 644 ckpt/model.safetensors
	chmod 700 ckpt
	shares_with nobody
}

@test "the folders above the target of a link count" {
	mkdir -p store/blobs
	mv ckpt/model.safetensors store/blobs/abc
	ln -s ../store/blobs/abc ckpt/model.safetensors
	shares_with "member outsider"
	chmod 700 store
	shares_with nobody
}

@test "ACLs count, on files and on folders" {
	set_acl ckpt/model.safetensors 4 4 2 1234 4
	shares_with "member outsider"
	set_acl ckpt/model.safetensors 4 4 2 $STRANGER 0
	shares_with nobody
	set_acl ckpt/model.safetensors 4 4 8 $STRANGER 0
	shares_with member
	set_acl ckpt/model.safetensors 0 0 2 1234 4
	shares_with nobody
	set_acl ckpt/model.safetensors 4 4 2 1234 4
	set_acl ckpt 5 5 2 $STRANGER 0
	shares_with nobody
}

@test "a private side file closes only the export that carries it" {
	echo secret >ckpt/modeling_private.py
	echo secret >ckpt/train.log
	chmod 600 ckpt/train.log
	mount_at open ckpt -o allow_other
	equal "$(who_reads open/export/hf/modeling_private.py)" "member outsider"
	chmod 600 ckpt/modeling_private.py
	mount_at mnt ckpt -o allow_other
	equal "$(who_reads mnt/export/hf/modeling_private.py)" nobody
	equal "$(who_reads mnt/model/w.npy)" "member outsider"
	ckptfs export ckpt export/hf hf
	ckptfs export ckpt export/state.pt state.pt
	equal "$(stat -c %a hf hf/modeling_private.py state.pt | xargs)" "700 600 644"
}

@test "a private folder that holds both a checkpoint and its export takes nothing from the export" {
	chmod 700 .
	ckptfs export ckpt export/hf hf
	ckptfs export ckpt export/hf ../outside
	equal "$(stat -c %a hf hf/config.json ../outside ../outside/config.json | xargs)" "755 644 700 600"
}

@test "an export is closed to a group that its folder gives it, and the export of a run to all that one step forbids" {
	chmod 640 ckpt/model.safetensors
	mkdir -m 2755 theirs
	chgrp $STRANGER theirs
	ckptfs export ckpt export/state.pt theirs/state.pt
	equal "$(stat -c '%a %g' theirs/state.pt)" "600 $STRANGER"
	forge 'for n in 1, 2: safetensors(f"run/step-{n}/model.safetensors", {"w": T([4])})'
	chmod 600 run/step-2/model.safetensors
	ckptfs export run step-1/model/w.npy open.npy
	ckptfs export run . all
	equal "$(stat -c %a open.npy all/step-2/model/w.npy | xargs)" "644 600"
}

@test "private --hf-assets stay private" {
	mkdir -m 700 assets
	echo '{}' >assets/config.json
	mount_at mnt ckpt -o allow_other --hf-assets assets
	cat mnt/export/hf/config.json
	ckptfs export --hf-assets assets ckpt export/hf hf
	equal "$(who_reads mnt/export/hf/config.json), $(who_reads hf/config.json)" "nobody, nobody"
}

is_closed() {
	[[ $(who_reads mnt/model/w.npy) == nobody ]]
}

@test "a permission that is taken away closes a live mount, even where its pages are cached" {
	mount_at mnt ckpt -o allow_other
	equal "$(who_reads mnt/model/w.npy)" "member outsider"
	exec 5<mnt/model/w.npy
	chmod 600 ckpt/model.safetensors
	wait_until is_closed
	exec 5<&-
}
