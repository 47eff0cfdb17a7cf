#!/usr/bin/env bats
# Writers under other names, with threads, killed, or where the daemon cannot see them.

load helpers

STATE=optim/aux_head.weight/exp_avg

setup() {
	common_setup
	printf '\x00\x00\x80\x3f%.0s' {1..30} >ones.bin
	printf '\x00\x00\x00\x40%.0s' {1..30} >twos.bin
	head -c 100 ones.bin >short.bin
	mkdir bin
	for tool in cp mv mkdir; do
		cp "$(command -v $tool)" bin/g$tool
	done
	PATH=$PWD/bin:$PATH
}

# move TOOL FILE DESTINATION: moves a copy of the file.
move() {
	cp "$2" moved
	"$1" moved "$3"
}

moves_with() {
	cp "$SCRATCH"/work/*.bin .
	mount_case "$UNPRIMED" --allow-overwrite
	move "$1" ones.bin "mnt/$STATE.bin"
	move "$1" twos.bin "mnt/$STATE.bin"
	fails move "$1" short.bin "mnt/$STATE.bin"
	cmp moved short.bin
	cmp "mnt/$STATE.bin" twos.bin
	fails move "$1" short.bin "mnt/${STATE}_sq.bin"
	equal "$(xattr origin "mnt/${STATE}_sq.bin")" primed

	head -c 48 ones.bin >part.bin
	move "$1" part.bin "mnt/views/dim0=3/rank1/$STATE.bin"
	equal "$(floats "mnt/$STATE.bin" | xargs -n1 | uniq -c | xargs)" "12 2 12 1 6 2"

	for value in ones twos; do
		head -c 24 $value.bin >six.bin
		move "$1" six.bin mnt/model/norm.bias.bin
		cmp mnt/model/norm.bias.bin six.bin
	done

	for rate in 0.25 0.125; do
		jq ".[0].lr = $rate" mnt/param_groups.json >groups.json
		"$1" groups.json mnt/param_groups.json
	done
	fails move "$1" short.bin mnt/param_groups.json
	json_has mnt/param_groups.json '.[0].lr == 0.125'
	problems_say refused
	never_says 'not removed'
}

@test "mv replaces any writable file, and keeps the earlier value if the new one is refused, whatever it is called" {
	for_each moves_with mv gmv
}

@test "rm of what can only be replaced changes nothing, and problems.txt says so" {
	mount_case "$UNPRIMED"
	cp ones.bin "mnt/$STATE.bin"
	rm "mnt/views/dim0=3/rank1/$STATE.bin"
	cmp "mnt/$STATE.bin" ones.bin
	problems_say "rank1/$STATE.bin: was not removed"
}

@test "a process that has removed a written value sees the saved one, and cannot create over it twice" {
	mount_case "$UNPRIMED" --allow-overwrite
	forge '
import os
path = Path("mnt/model/norm.bias.bin")
saved = path.read_bytes()
path.write_bytes(bytes(24))
path.unlink()
with open(path, "xb") as file:
    file.write(b"a" * 24)
try:
    open(path, "xb")
except FileExistsError:
    os.remove("mnt/model/norm.bias.npy")
assert path.read_bytes() == saved'
}

@test "a state that was seen to be missing can be created although another rank has primed it since" {
	mount_case "$UNPRIMED"
	forge "
import os, subprocess
mine, other = (f'mnt/views/dim0=3/rank{rank}/$STATE.bin' for rank in (0, 1))
assert not os.path.exists(mine)
with open('part.bin', 'wb') as file:
    file.write(b'b' * 48)
with open('mnt/optim/aux_head.bias/.tmp', 'wb'):  # Under Yama, only an open writer shows that ranks are at work.
    assert not os.path.exists(mine)
    subprocess.run(['gcp', 'part.bin', other], check=True)
with open(mine, 'xb') as file:
    file.write(b'a' * 48)
assert Path('mnt/$STATE.bin').read_bytes() == b'a' * 48 + b'b' * 48 + bytes(24)"
}

@test "mkdir lists a view whatever it is called, and so does touch" {
	mount_case "$UNPRIMED"
	gmkdir mnt/views/dim0=2
	touch mnt/views/dim0=3
	gmkdir -p mnt/views/dim0=4/optim/freqs
	equal "$(listing mnt/views)" "dim0=2 dim0=3 dim0=4 saved"
	equal "$(xattr origin mnt/optim/freqs/exp_avg.npy)" primed
}

# threaded ENDING: writes twos.bin to standard output among other threads, and then runs the Python statement.
threaded() {
	"${PREFIX[@]}" python3 -c '
import os, threading, time
for _ in range(4):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
os.write(1, open("twos.bin", "rb").read())
'"$1"
}

# Runs a command with its output in the state's file, which no other process has open.
into_state() {
	sh -c 'exec "$@" >"$0"' "mnt/$STATE.bin" "$@"
}

exits_are_told_from_kills() {
	local PREFIX=(into_state) ending
	for ending in pass "$@"; do
		for _ in {1..5}; do
			cp ones.bin "mnt/$STATE.bin"
			threaded "$ending"
			cmp "mnt/$STATE.bin" twos.bin
		done
	done
	silent cat mnt/problems.txt
	cp ones.bin "mnt/$STATE.bin"
	for signal in 9 15 11; do
		exits $((128 + signal)) threaded "os.kill(os.getpid(), $signal); time.sleep(600)"
		cmp "mnt/$STATE.bin" ones.bin
	done
	problems_say "$STATE.*killed"
}

@test "a threaded writer's value is stored when it exits, and dropped when it is killed" {
	ulimit -c 0
	mount_case "$UNPRIMED"
	exits_are_told_from_kills 'threading.Thread(target=os._exit, args=(0,)).start(); time.sleep(600)'
}

@test "ckptfs cat can write into a mount" {
	forge 'sparse_safetensors("a.safetensors", {"w": [1 << 20]}); safetensors("b.safetensors", {"w": T([1 << 20], seed=1)})'
	mount_at mnt a.safetensors --allow-overwrite
	sh -c 'exec "$0" cat --threads 4 b.safetensors model/w.npy >mnt/model/w.npy' "$CKPTFS"
	ckptfs cat b.safetensors model/w.bin | cmp - mnt/model/w.bin
}

@test "a child that only inherited the file neither stores it nor spoils it" {
	mount_case "$UNPRIMED"
	cp ones.bin "mnt/$STATE.bin"
	forge "
import os
path, twos = Path('mnt/$STATE.bin'), Path('twos.bin').read_bytes()
with open(path, 'r+b', buffering=0) as file:
    file.write(twos[:60])
    for end in (lambda: os._exit(0), lambda: os.kill(os.getpid(), 9)):
        os.waitpid(os.fork() or end(), 0)
        assert path.read_bytes() == Path('ones.bin').read_bytes()
    file.write(twos[60:])
assert path.read_bytes() == twos"
}

@test "a writer may open its own standard output by name" {
	mount_case "$UNPRIMED"
	for value in ones twos; do
		into_state dd if=$value.bin of=/dev/stdout status=none
		cmp "mnt/$STATE.bin" $value.bin
	done
}

@test "a daemon that may not trace its callers still tells exits from kills, and lets mv work" {
	((EUID == 0)) || skip "only root can give the daemon fewer rights than its callers"
	ulimit -c 0
	# shellcheck disable=SC2034 # The ckptfs function reads it.
	local WRAPPER=(setpriv --bounding-set=-sys_ptrace --inh-caps=-all)
	mount_case "$UNPRIMED" --allow-overwrite
	exits_are_told_from_kills
	head -c 24 twos.bin >six.bin
	move gmv six.bin mnt/model/norm.bias.bin
	cmp mnt/model/norm.bias.bin six.bin
	fails mkdir mnt/views/dim0=2
	says exists
	touch mnt/views/dim0=2
	equal "$(listing mnt/views)" "dim0=2 saved"
}

need_namespaces() {
	unshare --pid --fork true 2>/dev/null || skip "this user cannot make a PID namespace"
}

@test "a writer in a nested PID namespace is seen" {
	need_namespaces
	mount_case "$UNPRIMED"
	cp ones.bin "mnt/$STATE.bin"
	local PREFIX=(unshare --pid --fork sh -c "\"\$@\" >mnt/$STATE.bin; exit" sh)
	exits 137 threaded 'os.kill(os.getpid(), 9)'
	cmp "mnt/$STATE.bin" ones.bin
	threaded pass
	cmp "mnt/$STATE.bin" twos.bin
}

@test "a writer outside the daemon's PID namespace stores valid values and no others" {
	need_namespaces
	# The leak checker looks for its threads in /proc, which is another namespace's here.
	ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 unshare --pid --fork "$CKPTFS" mount -f "$UNPRIMED/ckpt" mnt 3>&- &
	local daemon=$! PREFIX=(into_state)
	wait_until test -e mnt/index.tsv
	for words in cp 'rsync -I' 'move mv'; do
		read -ra writer <<<"$words"
		"${writer[@]}" twos.bin "mnt/$STATE.bin"
		exec 5<"mnt/$STATE.bin"
		"${writer[@]}" ones.bin "mnt/$STATE.bin"
		fails "${writer[@]}" short.bin "mnt/$STATE.bin"
		cmp "mnt/$STATE.bin" ones.bin
		cmp - twos.bin <&5
		exec 5<&-
	done

	# A kill cannot be seen, so only an incomplete value is dropped.
	exits 137 threaded 'os.ftruncate(1, 60); os.kill(os.getpid(), 9)'
	cmp "mnt/$STATE.bin" ones.bin
	exits 137 threaded 'os.kill(os.getpid(), 9)'
	cmp "mnt/$STATE.bin" twos.bin

	forge "
import mmap
from concurrent.futures import ThreadPoolExecutor
with open('mnt/$STATE.bin', 'w+b') as file:
    file.truncate(120)
    mapping = mmap.mmap(file.fileno(), 0)
assert Path('mnt/$STATE.bin').read_bytes() == Path('twos.bin').read_bytes()
mapping[:] = b'a' * 120
mapping.close()
assert Path('mnt/$STATE.bin').read_bytes() == b'a' * 120
with ThreadPoolExecutor(5) as ranks:
    list(ranks.map(lambda n: Path(f'mnt/views/dim0=5/rank{n}/$STATE.bin').write_bytes(bytes([n]) * 24), range(5)))
assert Path('mnt/$STATE.bin').read_bytes() == b''.join(bytes([n]) * 24 for n in range(5))"
	fusermount3 -u mnt
	wait "$daemon"
}
