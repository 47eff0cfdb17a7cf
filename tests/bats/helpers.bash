# Shared by every test file. It uses nothing that bats 1.2 lacks.
# Each test runs in a scratch folder of its own, which also holds its home, index and overlay.
# shellcheck disable=SC2034 # The variables are for the test files.

ROOT=$(cd "$BATS_TEST_DIRNAME/../.." && pwd)
CKPTFS_BUILD=$(realpath -m "${CKPTFS_BUILD:-$ROOT/build}")
CKPTFS=$(realpath -m "${CKPTFS:-$CKPTFS_BUILD/ckptfs}")
FIXTURES=$ROOT/tests/fixtures
MISHAPS=$ROOT/tests/mishaps
TOOLS=$ROOT/tests/tools

# FSDP2 and AdamW on 4 ranks.
FSDP=$FIXTURES/dcp-fsdp2-adamw
# The same, but aux_head.weight [5,6], aux_head.bias and tok_embeddings.weight have no state.
UNPRIMED=$FIXTURES/dcp-missing-some-state
ZERO2=$FIXTURES/deepspeed-zero2-bf16
LLAMA=$FIXTURES/safetensors-llama-index

# Seconds after which something counts as hung.
PATIENCE=120

common_setup() {
	set -o pipefail
	export LC_ALL=C PYTHONUTF8=1 PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$TOOLS
	unset RANK WORLD_SIZE SLURM_PROCID SLURM_NTASKS
	SCRATCH=$(realpath "$(mktemp -d "${TMPDIR:-/tmp}/ckptfs-bats.XXXXXX")")
	# A daemon has no standard error, so sanitizers report to files, which teardown looks for.
	export ASAN_OPTIONS=${ASAN_OPTIONS:+$ASAN_OPTIONS:}log_path=$SCRATCH/sanitizer
	export UBSAN_OPTIONS=${UBSAN_OPTIONS:+$UBSAN_OPTIONS:}log_path=$SCRATCH/sanitizer
	export TSAN_OPTIONS=${TSAN_OPTIONS:+$TSAN_OPTIONS:}log_path=$SCRATCH/sanitizer
	work_in "$SCRATCH/work"
}

work_in() {
	mkdir -p "$1/mnt"
	cd "$1" || return
	export XDG_CACHE_HOME=$1/cache XDG_DATA_HOME=$1/data
}

setup() {
	common_setup
}

teardown() {
	local job point status=0
	cd /
	while read -r point; do
		fusermount3 -uz "$(printf %b "$point")" || status=1
	done < <(findmnt -rno TARGET | grep -F "$SCRATCH/" | tac)
	for job in $(jobs -pr); do
		kill "$job" 2>/dev/null || true
	done
	if ! flock -w "$PATIENCE" "$SCRATCH/daemons" true; then
		echo "a daemon outlived its mount"
		status=1
	fi
	if compgen -G "$SCRATCH/sanitizer.*"; then
		cat "$SCRATCH"/sanitizer.*
		status=1
	fi
	chmod -R u+rwX "$SCRATCH"
	rm -rf --one-file-system "$SCRATCH"
	return "$status"
}

# Running things

# A daemon must not inherit descriptor 3, or bats waits for it. It does inherit a lock, by which teardown sees it end.
# WRAPPER is a command to run the program under.
ckptfs() {
	{
		flock -s 9
		timeout -k 5 "$PATIENCE" "${WRAPPER[@]}" "$CKPTFS" "$@"
	} 3>&- 9>>"$SCRATCH/daemons"
}

# mount_at MNT CKPT [OPTION...]
mount_at() {
	[[ -d $1 ]] || mkdir "$1"
	ckptfs mount "${@:3}" "$2" "$1"
}

# Sets NAMES to the options that a case needs.
names_of() {
	NAMES=()
	[[ ! -e $1/param-names.txt ]] || NAMES=(--names "$1/param-names.txt")
}

# mount_case CASE [OPTION...]: mounts at mnt.
mount_case() {
	names_of "$1"
	mount_at mnt "$1/ckpt" "${NAMES[@]}" "${@:2}"
}

# mount_in_foreground CKPT [OPTION...]: mounts at mnt, and sets DAEMON to the process id.
mount_in_foreground() {
	"$CKPTFS" mount -f "${@:2}" "$1" mnt 3>&- &
	DAEMON=$!
	wait_until test -e mnt/index.tsv
}

# slowfs SOURCE MNT [DELAY_MS] [NAME]: a read-only mirror in which reads of NAME give EIO.
slowfs() {
	mkdir -p "$2"
	"$CKPTFS_BUILD/slowfs" "$(realpath "$1")" "$PWD/$2" "${3:-0}" "${@:4}" 3>&-
}

# copy_case CASE [DESTINATION]: a writable copy of the case's checkpoint, by default ./ckpt.
copy_case() {
	cp -r "$1/ckpt" "${2:-ckpt}"
	chmod -R u+w "${2:-ckpt}"
}

# Runs Python statements with the writers of tests/tools/forge.py in scope.
forge() {
	python3 -c "from forge import *"$'\n'"$1"
}

# Runs ckptfs bound by file permissions, as root otherwise is not.
unprivileged() {
	local WRAPPER=()
	((EUID != 0)) || WRAPPER=(setpriv "--bounding-set=-dac_override,-dac_read_search,-fowner" --inh-caps=-all)
	ckptfs "$@"
}

# with_file_limit KIB COMMAND...: no file can grow past the limit, much as on a full disk.
with_file_limit() (
	trap '' XFSZ
	ulimit -f "$1"
	"${@:2}"
)

# on_small_disk KIB ARGUMENT...: runs ckptfs with little room in ./small, and lists in ./left what remains there.
# The disk is a real one where the system allows namespaces.
on_small_disk() {
	mkdir -p small
	# shellcheck disable=SC2016 # The inner shell expands these.
	local script='"$@"; status=$?; find small -mindepth 1 >left; exit $status' WRAPPER
	if unshare -Urm mount -t tmpfs tmpfs small 2>/dev/null; then
		WRAPPER=(unshare -Urm sh -c "mount -t tmpfs -o size=$1k tmpfs small; $script" sh)
		ckptfs "${@:2}"
	else
		WRAPPER=(sh -c "$script" sh)
		with_file_limit "$1" ckptfs "${@:2}"
	fi
}

# with_home FOLDER COMMAND...: no XDG variable is set.
with_home() (
	unset XDG_CACHE_HOME XDG_DATA_HOME
	HOME=$PWD/$1 "${@:2}"
)

# on_terminal ARGUMENT...: runs ckptfs with a pseudo-terminal for its output.
on_terminal() {
	SHELL=$BASH script -qec "$(printf '%q ' "$CKPTFS" "$@")" /dev/null </dev/null 3>&-
}

wait_until() {
	local deadline=$((SECONDS + PATIENCE))
	until "$@"; do
		((SECONDS < deadline)) || fail "gave up waiting for: $*" || return
		sleep 0.01
	done
}

# for_each FUNCTION ITEM...: calls the function with each item, in a folder of its own, and reports all that fail.
for_each() {
	local items=("${@:2}") pids=() base at failed=0 width
	((${#items[@]} > 0))
	base=$(mktemp -d "$SCRATCH/each.XXXXXX")
	width=$(nproc)
	for ((at = 0; at < ${#items[@]} + width; at++)); do
		if ((at >= width)) && ! wait "${pids[at - width]}"; then
			echo "FAILED: ${items[at - width]}"
			tail -n 12 "$base/$((at - width)).log"
			failed=1
		fi
		((at < ${#items[@]})) || continue
		(
			trap - DEBUG
			trap 'echo "  at line $LINENO: $BASH_COMMAND" >&2' ERR
			work_in "$base/$at"
			"$1" "${items[at]}"
		) >"$base/$at.log" 2>&1 3>&- &
		pids[at]=$!
	done
	return "$failed"
}

# Assertions

fail() {
	printf '%s\n' "$@" >&2
	return 1
}

# equal ACTUAL EXPECTED. Two failed commands would both give nothing, so nothing never passes.
equal() {
	[[ -n $2 && $1 == "$2" ]] || fail "expected: $2" "     got: $1"
}

# silent COMMAND...: succeeds and prints nothing.
silent() {
	exits 0 "$@" || return
	[[ -z $output ]] || fail "expected no output from: $*" "$output"
}

# exits STATUS COMMAND...: leaves both streams in $output.
exits() {
	local status=0
	output=$("${@:2}" 2>&1) || status=$?
	((status == $1)) || fail "expected status $1, got $status, from: ${*:2}" "$output"
}

# fails COMMAND...: an ordinary tool reports a failure. A crash, a timeout or a tool that is not there does not count,
# and nor does a failure without a message. For ckptfs itself, use `refused`.
fails() {
	local status=0 expected=1
	output=$("$@" 2>&1) || status=$?
	case $1 in
	ls) expected=2 ;;
	rsync) expected=23 ;;
	esac
	[[ $status == "$expected" && -n $output ]] ||
		fail "expected status $expected and a message, got $status, from: $*" "$output"
}

# refused COMMAND...: ckptfs gives up in the proper way, which a crash does not.
refused() {
	exits 2 "$@" || return
	[[ $'\n'$output == *$'\n'ckptfs:* ]] || fail "the message does not start with 'ckptfs:'" "$output"
}

# says PATTERN...: $output matches every one, in any letter case.
says() {
	local pattern
	for pattern; do
		grep -Eiq -- "$pattern" <<<"$output" || fail "nothing matches '$pattern' in:" "$output" || return
	done
}

never_says() {
	! grep -Eiq -- "$1" <<<"$output" || fail "something matches '$1' in:" "$output"
}

problems_say() {
	exits 0 cat mnt/problems.txt && says "$@"
}

# json_has FILE FILTER
json_has() {
	jq -e "$2" "$1" >/dev/null || fail "not true of $1: $2" "$(head -c 2000 "$1")"
}

# has_values TREE EXPECTED: every row of an expected.tsv has its bytes.
has_values() {
	awk -F'\t' -v tree="$1" '{ print $4 "  " tree "/" $1 ".bin" }' "$2" | sha256sum --quiet -c
}

# matches TREE EXPECTED: the index, the listing and the bytes are those of an expected.tsv, where extra/ is a sample.
matches() {
	has_values "$1" "$2" || return
	find "$1/" -name '*.npy' -printf '%P\n' | awk -F'\t' '
		FILENAME == ARGV[1] { wanted[$1] = $2 " " $3; next }
		FILENAME == ARGV[2] { if (FNR > 1 && $6 != "missing") indexed[$1] = $2 " " $3; next }
		{ listed[substr($0, 1, length($0) - 4)] }
		function fault(path, text) { print path ": " text; status = 1 }
		END {
			for (path in indexed) if (!(path in wanted) && path !~ /^extra\//) fault(path, "indexed, but not expected")
			for (path in listed) if (!(path in indexed)) fault(path, "listed, but not indexed")
			for (path in wanted) {
				if (!(path in listed)) fault(path, "not listed")
				if (indexed[path] != wanted[path]) fault(path, "is " indexed[path] ", not " wanted[path])
			}
			exit status
		}' "$2" "$1/index.tsv" -
}

# Reading things

# columns NAME...: those columns of a TSV table on standard input, joined by spaces, without the header.
columns() {
	awk -F'\t' -v names="$*" '
		NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i; count = split(names, name, " "); next }
		{ for (i = 1; i <= count; i++) printf "%s%s", name[i] in at ? $at[name[i]] : "?", i < count ? " " : "\n" }'
}

# row PATH NAME...: the same for the rows with that path.
row() {
	WANTED=$1 awk -F'\t' 'NR == 1 { for (i = 1; i <= NF; i++) if ($i == "path") at = i }
		NR == 1 || $at == ENVIRON["WANTED"]' | columns "${@:2}"
}

# The names in a folder, on one line.
listing() {
	find "$1/" -mindepth 1 -maxdepth 1 -printf '%f\n' | sort | paste -sd' '
}

# numbers TYPE [FILE]: the values as od shows them, on one line.
numbers() {
	od -An -v -t "$1" "${2:--}" | xargs
}

floats() {
	numbers f4 "$@"
}

# The values of a float32 file, each once.
distinct() {
	od -An -v -w4 -t f4 "$1" | sort -gu | xargs
}

xattr() {
	getfattr --absolute-names --only-values -n "user.$1" "$2"
}

# Names, sizes, times and bytes of all in a folder.
snapshot() {
	find "$1" -printf '%p %s %T@ %C@\n' -type f -exec sha256sum {} + | sort
}

# Damaging things

# overwrite FILE OFFSET BYTES, with the bytes in printf's notation.
overwrite() {
	printf %b "$3" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

halve() {
	truncate -s $(($(stat -c %s "$1") / 2)) "$1"
}

# As a Windows editor would save it.
add_bom_and_crlf() {
	sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' "$1"
}

# serves_no_wrong_byte EXPECTED: every tensor in mnt is right or fails to read. Those that read go to ./served.
serves_no_wrong_byte() {
	awk -F'\t' '{ print $4 "  mnt/" $1 ".bin" }' "$1" | { sha256sum -c 2>/dev/null || true; } >verdicts
	sed -n 's,^mnt/\(.*\)\.bin: OK$,\1,p' verdicts | sort >served
	! grep 'FAILED$' verdicts
}
