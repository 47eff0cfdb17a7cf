#!/usr/bin/env bats
# What open files and folders see while the tree changes, and what they cost the daemon.

load helpers

setup() {
	common_setup
	forge 'sparse_safetensors("a.safetensors", {"v": [4], "w": [1 << 18]})'
}

# Runs Python with put(byte), which fills model/w with that byte.
with_put() {
	python3 -c '
import mmap, os, subprocess, sys, threading
SIZE, W = 1 << 20, "mnt/model/w.bin"
def put(byte, path=W):
    with open(path, "wb") as file:
        file.write(bytes([byte]) * SIZE)
def put_by_rename(byte):
    put(byte, "mnt/model/.tmp")
    os.replace("mnt/model/.tmp", W)
def read(path=W):
    with open(path, "rb") as file:
        return file.read()
'"$1" 3>&-
}

keeps_its_value() {
	forge 'sparse_safetensors("a.safetensors", {"v": [4], "w": [1 << 18]})'
	mount_at mnt a.safetensors --allow-overwrite "$1"
	CKPTFS=$CKPTFS with_put '
changes = [
    lambda: put(2),
    lambda: put_by_rename(2),
    lambda: os.remove("mnt/model/w.npy"),
    lambda: subprocess.run([os.environ["CKPTFS"], "revert", "a.safetensors"], check=True),
]
for path in W, "mnt/views/dim0=2/rank1/model/w.npy", "mnt/export/model.safetensors", "mnt/export/hf/model-00001-of-00001.safetensors":
    for number, change in enumerate(changes):
        put(1)
        with open(path, "rb", buffering=0) as file:
            first = file.read(4096)
            change()
            newer = read(path)
            assert newer[-1] == (2 if number < 2 else 0), (path, number)
            older = first + file.read()
        assert len(older) == len(newer) and set(older[-SIZE // 2 :]) == {1}, (path, number)'
}

@test "an open file or export keeps its value through a write, a rename, rm and revert" {
	for_each keeps_its_value --direct-io --no-direct-io
}

@test "a file that is open for both reading and writing keeps its value too" {
	mount_at mnt a.safetensors --allow-overwrite
	with_put '
put(1)
with open(W, "r+b") as file:
    put(2)
    assert set(file.read()) == {1}
assert set(read()) == {2}'
}

@test "a mapping keeps its value, even while a writer has truncated the file" {
	mount_at mnt a.safetensors --allow-overwrite --no-direct-io
	with_put '
for sharing in mmap.MAP_SHARED, mmap.MAP_PRIVATE:
    put(1)
    with open(W, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, sharing, mmap.PROT_READ)
    assert mapping[0] == 1
    with open(W, "wb") as writer:
        assert mapping[SIZE // 2] == 1 and os.path.getsize(W) == SIZE
        writer.write(bytes([2]) * SIZE)
    assert set(read()) == {2} and set(mapping[:]) == {1}
    mapping.close()'
}

@test "readers do not see what a writer has mapped until it is stored" {
	mount_at mnt a.safetensors --allow-overwrite --no-direct-io
	with_put '
with open(W, "rb", buffering=0) as early, open(W, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
    mapping[:4] = b"abcd"
    assert read()[:4] == bytes(4)
    mapping.flush()
    assert read()[:4] == b"abcd" and early.read(4) == bytes(4)'
}

@test "readers beside a busy writer get whole values, none older than the last that was stored" {
	mount_at mnt a.safetensors --allow-overwrite
	with_put '
stored, faults, done = 0, [], threading.Event()
def keep_reading(path):
    try:
        while not done.is_set():
            least = stored
            data = read(path)[-SIZE:]
            assert data == data[:1] * SIZE and data[0] >= least, path
    except (AssertionError, OSError) as fault:
        faults.append(fault)
readers = [threading.Thread(target=keep_reading, args=(path,)) for path in [W, W, "mnt/export/model.safetensors"] * 2]
for reader in readers:
    reader.start()
try:
    for byte in range(1, 60):
        (put if byte % 2 else put_by_rename)(byte)
        stored = byte
finally:
    done.set()
for reader in readers:
    reader.join()
assert not faults, faults'
}

@test "a value that is dropped while its file is being opened gives way to the one after it" {
	mount_in_foreground a.safetensors --allow-overwrite
	# With the readers' lock, the test does what a sweep would, just when the daemon has found the value.
	DAEMON=$DAEMON PATIENCE=$PATIENCE with_put '
import concurrent.futures, fcntl, glob, time
def patch():
    with open(W, "r+b") as file:
        return file.read()
for look in (read, lambda: read("mnt/export/model.safetensors"), patch, lambda: os.getxattr(W, "user.xxh128")):
    saved = look()
    put(1)
    (folder,) = glob.glob("data/**/overlay", recursive=True)
    with concurrent.futures.ThreadPoolExecutor() as pool, open(f"{folder}/readers.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        looked = pool.submit(look)
        deadline = time.monotonic() + float(os.environ["PATIENCE"])
        while not any("->" in words and os.environ["DAEMON"] in words for words in map(str.split, open("/proc/locks"))):
            assert time.monotonic() < deadline and not looked.done(), "the daemon did not wait for the lock"
            time.sleep(0.01)
        subprocess.run([os.environ["CKPTFS"], "revert", "a.safetensors"], check=True)
        for file in glob.glob(f"{folder}/data/*"):
            os.remove(file)
    assert looked.result() == saved'
}

@test "writers that patch one file at the same time keep each other's changes" {
	mount_at mnt a.safetensors --allow-overwrite
	with_put '
first, second = (os.open(W, os.O_WRONLY) for _ in range(2))
os.pwrite(first, b"ab", 0), os.pwrite(second, b"cd", 2)
os.close(first), os.close(second)
assert read()[:5] == b"abcd\0"'
}

@test "a patch starts from the newest value, however long ago its file was opened" {
	mount_at mnt a.safetensors --allow-overwrite
	with_put '
with open(W, "r+b") as file:
    put(1)
    file.write(b"ab")
assert read()[:3] == b"ab\1"'
}

@test "rewinding a folder shows it as it is now" {
	mount_at mnt a.safetensors
	with_put '
folder = os.open("mnt/views", os.O_RDONLY)
assert os.listdir(folder) == ["saved"]
os.utime("mnt/views/dim0=2")
assert os.listdir(folder) == ["dim0=2", "saved"]'
}

@test "more than ten requests are served at once" {
	forge 'sparse_safetensors("many.safetensors", {f"w{n}": [4] for n in range(16)})'
	mount_in_foreground many.safetensors --allow-overwrite
	head -c 16 /dev/zero >mnt/model/w0.bin
	# While this holds the overlay's database, each commit waits in a thread of the daemon.
	DAEMON=$DAEMON PATIENCE=$PATIENCE with_put '
import glob, sqlite3, time
files = [open(f"mnt/model/w{n}.bin", "wb", buffering=0) for n in range(16)]
for file in files:
    file.write(bytes(16))
(path,) = glob.glob("data/**/overlay.sqlite", recursive=True)
database = sqlite3.connect(path, isolation_level=None)
database.execute("BEGIN IMMEDIATE")
closers = [threading.Thread(target=file.close) for file in files]
for closer in closers:
    closer.start()
deadline = time.monotonic() + int(os.environ["PATIENCE"])
while len(os.listdir("/proc/%s/task" % os.environ["DAEMON"])) <= 17 and any(each.is_alive() for each in closers):
    assert time.monotonic() < deadline
    time.sleep(0.01)
os.statvfs("mnt")
assert all(closer.is_alive() for closer in closers)
database.execute("ROLLBACK")'
}

# with_descriptors ULIMIT_OPTION COUNT COMMAND...
with_descriptors() (
	ulimit "$1" "$2"
	"${@:3}"
)

@test "the number of open writers is not bound by the soft limit on descriptors" {
	forge 'sparse_safetensors("many.safetensors", {f"w{n}": [1] for n in range(100)})'
	with_descriptors -Sn 64 mount_at mnt many.safetensors --allow-overwrite
	with_put '
files = [open(f"mnt/model/w{n}.bin", "wb", buffering=0) for n in range(100)]
for file in files:
    file.write(b"abcd")
for file in files:
    file.close()'
	equal "$(columns origin <mnt/index.tsv | uniq -c | xargs)" "100 written"
}

@test "writers past the hard limit are refused, and reading goes on" {
	forge 'safetensors("many.safetensors", {f"w{n}": T([1], [n]) for n in range(100)})'
	with_descriptors -n 64 mount_at mnt many.safetensors --allow-overwrite
	with_put '
import errno, struct
files, refused = [os.open(f"mnt/model/w{n}.bin", os.O_WRONLY | os.O_TRUNC) for n in range(99)], set()
for file in files:
    try:
        os.write(file, b"abcd")
    except OSError as error:
        refused.add(error.errno)
assert refused == {errno.ENFILE}, refused
assert read("mnt/model/w99.bin") == struct.pack("<f", 99)
os.close(files[0])
assert read("mnt/model/w0.bin") == b"abcd"'
	problems_say 'too many files.*ulimit'
}

@test "an export that has been read does not keep its step open" {
	forge 'for n in range(150): safetensors(f"run/step-{n}/model.safetensors", {"w": T([4])})'
	with_descriptors -n 128 mount_at mnt run
	cat mnt/step-{0..149}/export/model.safetensors | wc -c >total
	equal "$(cat total)" $((150 * $(stat -c %s mnt/step-0/export/model.safetensors)))
}
