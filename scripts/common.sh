# shellcheck shell=bash
# Sourced by the other scripts.

build_packages=(gcc libc6-dev make cmake pkgconf liburing-dev libnuma-dev libjansson-dev
    libucx-dev libsodium-dev libinih-dev libmicrohttpd-dev libncurses-dev libsystemd-dev
    libcurl4-openssl-dev python3-dev zlib1g-dev dataset-fashion-mnist)

# A pattern for the libraries that every system has, and that must match its loader.
# shellcheck disable=SC2034
glibc_libraries='(ld-linux[^ ]*|lib(c|dl|m|pthread|rt)\.so\.[0-9]+)'

# Installs the packages that building needs, and those named, where they are missing.
install_packages() {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian, so see to these yourself: ${build_packages[*]} $*" >&2
        return
    fi
    for package in "${build_packages[@]}" "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Configures and builds a directory. The other arguments go to CMake. The caller may set `targets`.
build() {
    cmake -S . -B "$@" >/dev/null
    cmake --build "$1" --parallel "$(nproc)" --target "${targets[@]:-all}" >/dev/null
}

find_nvcc() {
    PATH=$PATH:/usr/local/cuda/bin command -v nvcc
}

sources() {
    git ls-files --cached --others --exclude-standard "$@"
}

# Copies today's files, committed or not, into a new folder.
copy_sources() {
    mkdir -p "$1"
    sources -z | tar -c --null --ignore-failed-read -T - | tar -x -C "$1"
}
