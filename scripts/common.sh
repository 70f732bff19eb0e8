# shellcheck shell=bash
# What scripts/build, scripts/test and scripts/lint share. Sourcing it moves to the top of the checkout.

cd -P "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

# "a|b" is satisfied by either, and installs a.
build_packages=(
  ca-certificates cmake g++ ninja-build pkgconf
  libboost-dev libcli11-dev 'libcurl4-openssl-dev|libcurl4-gnutls-dev' libedit-dev libfmt-dev libhwy-dev
  libjs-marked libnuma-dev libpcre2-dev libssl-dev libutf8proc-dev libyaml-cpp-dev nlohmann-json3-dev opencl-c-headers
  libgif-dev libjpeg-dev libopenblas0 libpng-dev libsndfile1-dev libsoxr-dev libwebp-dev
)
test_packages=(
  ccache clang-19 clang-format-19 clang-tidy-19 git libclang-rt-19-dev libgmock-dev libgtest-dev librapidcheck-dev
  llvm-19 oclgrind openmpi-bin pocl-opencl-icd python3-dev python3-venv shellcheck
  clang-22 rocm-device-libs
  'chromium|chromium-browser' 'chromium-driver|chromium-chromedriver'
)

# For Intel's GPU compiler, which Debian builds for x86 alone.
[[ $(uname -m) != x86_64 ]] || test_packages+=(intel-opencl-icd)

PATH=$PATH:/usr/local/cuda/bin

say() { printf '%s\n' "$@" >&2; }

die() {
  say "error: $1"
  exit 1
}

is_installed() {
  local alternatives
  IFS='|' read -ra alternatives <<<"$1"
  [[ $(dpkg-query -W -f '<${db:Status-Status}>' "${alternatives[@]}" 2>/dev/null) == *'<installed>'* ]]
}

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "note: this is not Debian or Ubuntu; install the equivalents of these yourself: ${*%%|*}"
    return
  fi
  local package missing=() as_root=()
  for package; do
    is_installed "$package" || missing+=("${package%%|*}")
  done
  ((${#missing[@]})) || return 0

  say "Installing ${missing[*]}"
  [[ $(id -u) == 0 ]] || as_root=(sudo)
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
  # One unreachable third-party source fails the update, though the packages can be had.
  "${apt[@]}" update >&2 || true
  "${apt[@]}" install -y --no-install-recommends --no-remove "${missing[@]}" >&2 ||
    die "cannot install packages; as root, run: apt-get update && apt-get install ${missing[*]}"
}

install_build_tools() { install_packages "${build_packages[@]}"; }

install_test_packages() { install_packages "${build_packages[@]}" "${test_packages[@]}"; }

install_python_tools() {
  local requirements=tests/python/requirements.txt constraints=tests/python/constraints.txt
  local stamp=build/venv/installed base wanted
  base=$(pwd && python3 --version)
  wanted=$(echo "$base" && cat "$requirements" "$constraints")
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  say "Installing $requirements into build/venv"
  # Other versions of a few packages need no new download of PyTorch.
  [[ -f $stamp && $(head -n 2 "$stamp") == "$base" ]] || python3 -m venv --clear build/venv
  build/venv/bin/pip install --quiet --no-compile --disable-pip-version-check -r "$requirements" -c "$constraints" >&2
  printf '%s\n' "$wanted" >"$stamp"
}

install_test_tools() {
  install_test_packages
  install_python_tools
}

# One job a core, but no more than memory holds: the compiler needs up to 1.5 GB for a file of kernels.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local jobs bytes limit file quota period
  jobs=$(nproc)
  if read -r quota period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $quota != max ]]; then
    ((jobs * period <= quota)) || jobs=$(((quota + period - 1) / period))
  fi
  bytes=$(($(awk '/^MemAvailable:/ {print $2}' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if read -r limit 2>/dev/null <"$file" && [[ $limit != max ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  limit=$((bytes / 1500000000))
  ((jobs <= limit)) || jobs=$limit
  echo $((jobs > 0 ? jobs : 1))
}

cached_setting() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt 2>/dev/null || true; }

# configure PRESET [CMAKE_OPTION...]
configure() {
  local forget=()
  # CMake remembers an nvcc that has gone since.
  command -v "$(cached_setting CMAKE_CUDA_COMPILER)" >/dev/null || forget=(-U CMAKE_CUDA_COMPILER)
  cmake --preset "$1" --log-level WARNING "${forget[@]}" "${@:2}" >&2
}

# compile PRESET [OPTION...]
compile() { cmake --build --preset "$1" --parallel "$(job_count)" "${@:2}" >&2; }

warn_if_gpu_unused() {
  [[ -e /dev/nvidiactl ]] || nvidia-smi -L >/dev/null 2>&1 || return 0
  local cause rule
  cause=$(cached_setting NYBBLE_CUDA_PROBLEM)
  [[ $(cached_setting NYBBLE_CUDA) != OFF && -n $cause ]] || return 0
  rule=$(printf '=%.0s' {1..100})
  say "$rule" \
    "WARNING: this machine has an NVIDIA GPU, but nybble was built for the CPU alone:" \
    "$cause." \
    "Install the CUDA toolkit, version 12.5 or later, and run this script again." \
    "$rule"
}
