#!/usr/bin/env bats
# Which files go through the page cache, and that all of them can be mapped.

load helpers

# The kernel's part of the protocol that lets a file with direct I/O be mapped came with Linux 6.6.
allows_direct_mappings() {
	local library
	library=$(ckptfs --version | grep -o 'libfuse [0-9.]*' | cut -d' ' -f2)
	printf '6.6\n%s\n' "$(uname -r)" | sort -VC && printf '3.14\n%s\n' "$library" | sort -VC
}

# cached_after_reading FILE: how many of its bytes the page cache holds.
cached_after_reading() {
	cat "$1" >/dev/null
	fincore --bytes --noheadings --output RES "$1" | xargs
}

@test "by default every kind of file takes a shared mapping" {
	mount_case "$FSDP"
	for file in model/norm.weight.{npy,bin,pt,safetensors} export/{state.pt,model.safetensors,dcp/__0_0.distcp}; do
		python3 -c 'import mmap, sys
with open(sys.argv[1], "rb") as file:
    sys.exit(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ)[:] != file.read())' "mnt/$file"
	done
}

@test "only the files that loaders map are cached, where the system allows that" {
	mount_case "$FSDP"
	(($(cached_after_reading mnt/export/model.safetensors) > 0))
	cached=$(cached_after_reading mnt/export/dcp/__0_0.distcp)
	if allows_direct_mappings; then equal "$cached" 0; else ((cached > 0)); fi
	mount_at cached "$FSDP/ckpt" --no-direct-io
	(($(cached_after_reading cached/export/dcp/__0_0.distcp) > 0))
}

@test "torch's files ask for small buffers, since torch looks at each item's ends first" {
	mount_case "$FSDP"
	(($(stat -c %o mnt/export/dcp/__0_0.distcp) <= 16384))
	(($(stat -c %o mnt/export/state.pt) <= 16384))
}

daemon_has_read_mib() {
	(($(sed -n 's/^rchar: //p' "/proc/$DAEMON/io") >> 20 == $1))
}

@test "a file is gathered when it is opened, but only while files are being read whole" {
	forge 'sparse_safetensors("a.safetensors", {f"w{n}": [1 << 19] for n in range(8)})'
	mount_in_foreground a.safetensors --direct-io --threads 2
	head -qc 128 mnt/model/w{0..7}.bin >/dev/null
	daemon_has_read_mib 0
	cmp mnt/model/w0.bin <(head -c 2M /dev/zero)
	daemon_has_read_mib 2
	{ wait_until daemon_has_read_mib 3; } <mnt/model/w1.bin
}
