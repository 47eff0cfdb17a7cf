#!/usr/bin/env bats
# Files and folders under a checkpoint that change, lead elsewhere or are too many to keep open.

load helpers

forge_weight() {
	forge "
w = T([65536], seed=$1)
dcp('$2', {'model': {'w': w}}), raw('w$1.bin', w)"
}

# with_times_kept FILE COMMAND...: the file's mtime is put back afterwards, by a call that does not open the file.
with_times_kept() {
	touch -r "$1" times
	"${@:2}"
	touch -h -r times "$1"
}

mirror_is_current() {
	[[ $(stat --cached=never -c %z mirror/__0_0.distcp) == $(stat -c %z ckpt/__0_0.distcp) ]]
}

@test "a new ctime alone does not harm a mount, before or after the first read" {
	forge_weight 1 ckpt
	for accident in 'chmod -R u+r ckpt' "chown -R $EUID ckpt" 'cp -al ckpt backup; rm -r backup' 'mv ckpt/__0_0.distcp .; mv __0_0.distcp ckpt'; do
		mount_at mnt ckpt --direct-io
		for _ in 1 2; do
			sleep 0.02 # The kernel's clock for files is coarse.
			eval "$accident"
			cmp mnt/model/w.bin w1.bin
		done
		silent cat mnt/problems.txt
		ckptfs unmount mnt
	done
}

@test "a new ctime alone does not stop the first write" {
	copy_case "$UNPRIMED"
	mount_at mnt ckpt
	chmod -R u+r ckpt
	touch mnt/optim/aux_head.bias
	equal "$(floats mnt/optim/aux_head.bias/exp_avg.bin)" "0 0 0 0 0"
}

@test "one byte that is rewritten under a mount is noticed, though the mtime is put back and the mode changes" {
	for route in ckpt/__0_0.distcp hard-link; do
		rm -rf ckpt hard-link
		forge_weight 1 ckpt
		ln ckpt/__0_0.distcp hard-link
		mount_at mnt ckpt --direct-io
		with_times_kept "$route" overwrite "$route" 100000 X
		chmod o-r "$route"
		fails cat mnt/model/w.bin
		says 'Input/output error'
		problems_say '__0_0.distcp: changed'
		ckptfs unmount mnt
	done
}

@test "a rewrite that this machine's kernel does not see is noticed in what was read before" {
	forge_weight 1 ckpt
	forge_weight 2 newer
	slowfs ckpt mirror
	mount_at mnt mirror --direct-io
	cmp mnt/model/w.bin w1.bin
	chmod -R u+r ckpt
	wait_until mirror_is_current
	cmp mnt/model/w.bin w1.bin
	with_times_kept ckpt/__0_0.distcp cp newer/__0_0.distcp ckpt
	wait_until mirror_is_current
	fails dd if=mnt/model/w.bin of=/dev/null
	problems_say '__0_0.distcp: changed'
}

@test "another file with the same size and mtime is not taken for the first" {
	forge_weight 1 ckpt
	forge_weight 2 newer
	mount_at mnt ckpt
	ln ckpt/__0_0.distcp kept
	with_times_kept ckpt/__0_0.distcp mv newer/__0_0.distcp ckpt
	fails dd if=mnt/model/w.bin of=/dev/null
	problems_say '__0_0.distcp: changed'
}

@test "a linked folder does not lead outside the checkpoint" {
	forge 'dcp("ckpt", {"model": {"w": T([4])}}, file_name="sub/deeper/data{}")'
	mv ckpt/sub ckpt/inside
	ln -s inside ckpt/sub
	equal "$(ckptfs cat ckpt model/w.bin | floats)" "0 1 2 3"

	mv ckpt/inside ckpt-outside
	for target in ../ckpt-outside "$PWD/ckpt-outside"; do
		ln -sfn "$target" ckpt/sub
		refused ckptfs export ckpt export/dcp out
		says 'sub/deeper/data0: lies outside the checkpoint in a linked folder'
		[[ ! -e out ]]
		exits 1 ckptfs check ckpt
	done

	rm ckpt/sub
	cp -rs "$PWD/ckpt-outside" ckpt/sub
	equal "$(ckptfs cat ckpt model/w.bin | floats)" "0 1 2 3"
}

@test "slow storage does not push the descriptors past their limit" {
	forge 'dcp("ckpt", {"model": {f"w{n}": T([200], ways=200) for n in range(2)}})'
	ckptfs stats ckpt >wanted
	slowfs ckpt mirror 3
	for limit in 24 64; do
		(
			ulimit -n "$limit"
			ckptfs stats mirror --state "state$limit" | cmp - wanted
			ckptfs check mirror --threads 64
			ckptfs export mirror views/dim0=50/export/dcp "out$limit"
		)
		ckptfs stats "out$limit" | cmp - wanted
	done
}

@test "no TSV cell starts a quote or a formula" {
	forge 'torch_save("a.pt", {key: T([1]) for key in ["\"a", "=1+1", "+b", "-c", "@d", " =e", "f=", "-1"]})'
	mount_at mnt a.pt
	ckptfs ls a.pt | cmp - mnt/index.tsv
	equal "$(columns saved_key <mnt/index.tsv | sort | paste -sd'|')" ' %3De|%22a|%2Bb|%2Dc|%3D1+1|%40d|-1|f='
	ckptfs ls --json a.pt >listed
	json_has listed 'any(.saved_key == "=1+1")'
}
