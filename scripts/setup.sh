# What the other scripts share: installing what is missing, and building. They source this file.
# System packages come from apt, and all else goes under build/.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
build=${KCD_BUILD_DIR:-$root/build}
venv=$build/venv

say() { printf '\033[1m%s\033[0m\n' "$*" | if [ -t 2 ]; then cat; else sed 's/\x1b\[[01]m//g'; fi >&2; }
fail() { say "error: $*"; exit 1; }

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    fail "this needs root, and there is no sudo. As root, run: $*"
  fi
}

is_installed() { [ "$(dpkg-query -W -f '${db:Status-Abbrev}' "$1" 2>/dev/null)" = "ii " ]; }

# Each argument is a package, or several joined by "|", of which the first on offer is taken.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu. Going on as if the equivalents of these are installed: $*"
    return
  fi
  local wanted choice missing=() chosen=()
  for wanted in "$@"; do
    is_installed "${wanted%%|*}" && continue
    # A later choice will do if the lists, as they are, know it and not the first.
    if [[ $wanted == *'|'* ]] && ! apt-cache show "${wanted%%|*}" >/dev/null 2>&1 &&
      apt-cache policy | grep -q ' Packages$' && is_installed "${wanted##*|}"; then
      continue
    fi
    missing+=("$wanted")
  done
  [ ${#missing[@]} = 0 ] && return
  say "Installing with apt: ${missing[*]%%|*}"
  as_root apt-get update -qq
  for wanted in "${missing[@]}"; do
    for choice in ${wanted//|/ }; do
      apt-cache show "$choice" >/dev/null 2>&1 && break
    done
    chosen+=("$choice")
  done
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${chosen[@]}" >/dev/null
}

need_build_packages() {
  # Debian 12's default Boost is older than Boost.Process v2.
  local boost='libboost-dev libboost-filesystem-dev'
  if grep -qs -E 'bookworm' /etc/os-release; then boost=libboost1.81-dev; fi
  # shellcheck disable=SC2086
  need_packages g++ cmake ninja-build pkg-config python3 python3-dev python3-venv $boost libabsl-dev \
    libcli11-dev libgrpc++-dev libhiredis-dev libprotobuf-dev libseccomp-dev libspdlog-dev \
    libssl-dev libsystemd-dev liburiparser-dev libzstd-dev nlohmann-json3-dev prometheus-cpp-dev \
    protobuf-compiler protobuf-compiler-grpc "$@"
}

# Installing a server's package would start it, and again at each boot. So one that is not there
# already is only unpacked, into build/servers, where the tests look for it.
need_servers() {
  local server libraries
  for server in "$@"; do
    PATH=$PATH:/usr/sbin:$build/servers/usr/bin:$build/servers/usr/sbin command -v "$server" >/dev/null &&
      continue
    command -v apt-get >/dev/null || { say "Install $server, or its tests fail"; continue; }
    say "Unpacking $server into $build/servers"
    mkdir -p "$build/servers"
    (
      cd "$build/servers"
      apt-get download -qq "$server" 2>/dev/null ||
        { as_root apt-get update -qq && apt-get download -qq "$server"; }
      mapfile -t libraries < <(dpkg-deb --field "$server"_*.deb Depends | tr , '\n' |
        awk '$1 ~ /^(lib|redis-tools)/ { print $1 }')
      need_packages "${libraries[@]}"
      dpkg-deb --extract "$server"_*.deb .
      rm "$server"_*.deb
      # Debian's redis-server is a link to a program of redis-tools.
      [ ! -L "usr/bin/$server" ] || ln -sf "/usr/bin/$(readlink "usr/bin/$server")" "usr/bin/$server"
    )
  done
}

need_test_packages() {
  need_build_packages catch2 dpkg-dev e2fsprogs librapidcheck-dev openssl patchelf
  need_servers haproxy redis-server
}

need_venv() { [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"; }

# Installs requirements files into $venv, unless they are there as they stand.
need_python_packages() {
  local installed=$venv/$(basename "$1")
  cat "$@" | cmp -s - "$installed" && return
  say "Installing into $venv: $(grep -h -v '^#' "$@" | xargs)"
  need_venv
  "$venv/bin/pip" install -q --disable-pip-version-check --no-compile "${@/#/--requirement=}"
  cat "$@" >"$installed"
}

need_test_python() { need_python_packages tests/requirements.txt "tests/requirements-${1:-oldest}.txt"; }

# fetch_nvrtc 'REQUIREMENT...' FOLDER
fetch_nvrtc() {
  [ -d "$2" ] && return
  say "Fetching NVIDIA's $1 into $2"
  need_venv
  local wheels
  read -r -a wheels <<<"$1"
  "$venv/bin/pip" install -q --disable-pip-version-check --no-deps --upgrade --target "$2.part" \
    "${wheels[@]}"
  mv "$2.part" "$2"
}

# kcd looks in build/nvrtc by itself. The other wheels hold the headers for users' source.
# A driver older than 580 cannot load what CUDA 13 makes.
need_nvrtc() {
  [ -z "${KCD_NVRTC:-}" ] || return 0
  local folder driver
  for folder in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda; do
    compgen -G "${folder:-/nonexistent}/lib64/libnvrtc.so.1[2-9].*" | grep -q -v -E 'so\.12\.[0-3]\.' && return
  done
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 || true)
  if [[ $driver =~ ^([0-9]+)\. ]] && [ "${BASH_REMATCH[1]}" -lt 580 ]; then
    fetch_nvrtc 'nvidia-cuda-nvrtc-cu12==12.9.* nvidia-nvjitlink-cu12==12.9.* nvidia-cuda-runtime-cu12==12.9.* nvidia-cuda-cccl-cu12==12.9.*' \
      "$build/nvrtc"
  else
    fetch_nvrtc 'nvidia-cuda-nvrtc==13.0.* nvidia-nvjitlink==13.0.* nvidia-cuda-runtime==13.0.* nvidia-cuda-cccl==13.0.* nvidia-cuda-crt==13.0.*' \
      "$build/nvrtc"
  fi
}

# Arguments go to CMake.
configure() {
  local generator=(-G Ninja)
  [ ! -e "$build/CMakeCache.txt" ] || generator=()
  cmake -S "$root" -B "$build" "${generator[@]}" --log-level=WARNING "$@" >/dev/null
}

# A compiler process can take 1.5 GB.
job_count() {
  awk -v cpus="$(nproc)" '/^MemAvailable/ { fit = int($2 / 1500000)
    print (fit < 1 ? 1 : fit < cpus ? fit : cpus) }' /proc/meminfo
}

# Compiles the commonest kernels beforehand, with the NVRTC that kcd finds.
make_ready() { python3 "$root/scripts/ready.py" "$build" >&2; }

# Arguments are targets. None means all.
build_targets() {
  say "Building in $build"
  cmake --build "$build" -j "$(job_count)" ${1:+--target "$@"} |
    if [ -t 1 ]; then sed -u -E 's/^(\[[0-9]+\/[0-9]+\]).*/\1\x1b[K\x1b[A/'; else grep -v -E '^\[[0-9]+/[0-9]+\]' || true; fi
}
