#!/usr/bin/env bats
# Starting and stopping a mount.

load helpers

options() {
	findmnt -no OPTIONS "$PWD/mnt" | tr , '\n'
}

@test "mount returns quietly once the tree can be read, and unmount removes it" {
	silent mount_case "$FSDP"
	matches mnt "$FSDP/expected.tsv"
	equal "$(findmnt -no FSTYPE "$PWD/mnt")" fuse.ckptfs
	silent ckptfs unmount mnt
	silent listing mnt
}

@test "-f stays in the foreground, and exits 0 at the unmount" {
	mount_in_foreground "$FSDP/ckpt"
	kill -0 "$DAEMON"
	ckptfs unmount mnt
	wait "$DAEMON"
}

@test "the call that fstab makes is a mount, and stays nosuid and nodev" {
	ckptfs "$FSDP/ckpt" mnt -o ro,noatime,dev,suid
	matches mnt "$FSDP/expected.tsv"
	exits 0 options
	says '^ro$' '^nosuid$' '^nodev$'
}

@test "a mount is nosuid and nodev, and has the kernel check permissions" {
	mount_case "$FSDP"
	exits 0 options
	says '^nosuid$' '^nodev$' '^default_permissions$'
	never_says allow_other
}

@test "a failed mount exits 2 and leaves nothing mounted" {
	mkdir empty
	refused ckptfs mount empty mnt
	says empty
	refused ckptfs mount -o frobnicate "$FSDP/ckpt" mnt
	says frobnicate
	exits 1 findmnt --mountpoint "$PWD/mnt"
}

@test "a bad mount point is refused" {
	refused ckptfs mount "$FSDP/ckpt" absent
	says absent 'No such file|exist'
	touch file
	refused ckptfs mount "$FSDP/ckpt" file
	says file 'folder|directory'
}

@test "swapped operands cannot mount a tree over its own checkpoint" {
	mkdir -p case mnt
	copy_case "$FSDP" case/ckpt
	ckptfs mount case/ckpt mnt
	refused ckptfs mount mnt case/ckpt
	says case/ckpt cover
	refused ckptfs mount mnt/export/dcp case
	says case cover
	refused ckptfs ls mnt
	says mnt 'is a ckptfs mount'
}

@test "a mount point that would cover the checkpoint or the overlay is refused" {
	copy_case "$FSDP" mnt/ckpt
	refused ckptfs mount mnt/ckpt mnt
	says mnt/ckpt 'cover|hide'
	refused ckptfs mount mnt/ckpt mnt/ckpt
	says mnt/ckpt 'cover|hide'
	refused ckptfs mount --state mnt/state "$FSDP/ckpt" mnt
	says mnt/state 'cover|hide'
}

@test "unmount refuses what is not mounted" {
	refused ckptfs unmount mnt
	says mnt 'not (a .*)?mount'
}

@test "two mounts of one checkpoint work side by side" {
	mount_case "$FSDP"
	mount_at second "$FSDP/ckpt"
	ckptfs unmount mnt
	matches second "$FSDP/expected.tsv"
}

@test "SIGTERM with a file open unmounts and exits" {
	mount_in_foreground "$FSDP/ckpt"
	exec 5<mnt/model/gate.weight.bin
	kill -TERM "$DAEMON"
	wait "$DAEMON"
	silent listing mnt
	exec 5<&-
}

@test "after kill -9, mount names the remedy and unmount clears the stale mount point" {
	mount_in_foreground "$FSDP/ckpt"
	kill -KILL "$DAEMON"
	wait "$DAEMON" || true
	fails ls mnt/model
	says "not connected"
	refused ckptfs mount "$FSDP/ckpt" mnt
	says mnt unmount
	ckptfs unmount mnt
	mount_case "$FSDP"
	matches mnt "$FSDP/expected.tsv"
}
