# Installs what is missing and builds. Sourced from the top of the tree.
# shellcheck shell=bash

BUILD_PACKAGES=(gcc libc6-dev meson ninja-build pkg-config libfuse3-dev fuse3 libsqlite3-dev libxxhash-dev
    libjansson-dev libpcre2-dev libzstd-dev zlib1g-dev libunistring-dev libyaml-dev bsdextrautils)
# shellcheck disable=SC2034
TEST_PACKAGES=(bats attr sqlite3 xxhash rsync jq zip unzip zstd python3 procps util-linux time mandoc zsh strace)

# need PACKAGE...
need() {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian or Ubuntu, so nothing is installed. Needed: $*" >&2
        return
    fi
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}" >&2
    if [ ${#as_root[@]} -gt 0 ] && ! command -v sudo >/dev/null; then
        echo "There is no sudo here. Install those packages as root, and run this again." >&2
        exit 2
    fi
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# A bare Debian has no /etc/mtab, without which fusermount3 cannot unmount for an ordinary user.
need_mtab() {
    [ ! -e /etc/mtab ] && [ "$(id -u)" != 0 ] || return 0
    echo "Making /etc/mtab with sudo: fusermount3 needs it" >&2
    sudo ln -sf /proc/self/mounts /etc/mtab
}

clang_version() {
    need clang
    clang -dumpversion | cut -d. -f1
}

# Prints the folder of conda-forge's libfuse, which is new enough to map files that use direct I/O.
new_fuse() {
    local prefix=${CKPTFS_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ckptfs-dev}/libfuse
    if [ ! -e "$prefix/lib/pkgconfig/fuse3.pc" ]; then
        command -v micromamba >/dev/null || { echo "A build with the newest libfuse needs micromamba." >&2 && exit 2; }
        micromamba create -y -q -p "$prefix" -c conda-forge --override-channels 'libfuse3>=3.17' >&2
    fi
    echo "$prefix"
}

# build VARIANT [MESON OPTION...]: sets CKPTFS and CKPTFS_BUILD.
build() {
    local variant=$1 options=("${@:2}") compiler=${CC:-cc} prefix log
    need "${BUILD_PACKAGES[@]}"
    export CKPTFS_BUILD=$PWD/build-$variant
    unset CKPTFS_SANITIZED
    case $variant in
    plain) CKPTFS_BUILD=$PWD/build ;;
    asan) options+=('-Db_sanitize=address,undefined' -Doptimization=1 -Dc_args=-fno-sanitize-recover=all) ;;
    tsan) options+=(-Db_sanitize=thread -Doptimization=1) ;;
    lint) compiler=clang options+=(--werror -Doptimization=0 -Ddebug=false) ;;
    fuzz)
        compiler=clang
        options+=('-Db_sanitize=address,undefined' -Db_lundef=false -Doptimization=1
            '-Dc_args=-fsanitize=fuzzer-no-link -fno-sanitize-recover=all')
        ;;
    new-fuse)
        prefix=$(new_fuse)
        options+=("-Dpkg_config_path=$prefix/lib/pkgconfig" "-Dc_link_args=-Wl,-rpath,$prefix/lib")
        ;;
    *) echo "There is no variant '$variant'." >&2 && exit 2 ;;
    esac
    [ "$variant" = plain ] || options+=(-Db_lto=false)
    case $variant in asan | tsan) export CKPTFS_SANITIZED=$variant ;; esac
    export CKPTFS=$CKPTFS_BUILD/ckptfs
    [ -e "$CKPTFS" ] || echo "Building in $CKPTFS_BUILD" >&2
    [ ! -e "$CKPTFS_BUILD/build.ninja" ] || options=("${@:2}" --reconfigure)
    log=$({ [ "${options[*]}" = --reconfigure ] || CC=$compiler meson setup "$CKPTFS_BUILD" "${options[@]}"; } 2>&1 &&
        ninja -C "$CKPTFS_BUILD" 2>&1) || { echo "$log" >&2 && exit 2; }
}
