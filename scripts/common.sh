# What the scripts share: installing missing packages, sizing the build, and configuring it.
# shellcheck shell=bash

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

# A requirement is a Debian package, or PACKAGE:PROGRAM if that program will do from any source.
# shellcheck disable=SC2034  # The scripts that source this file use it.
build_requirements=("g++:${CXX:-c++}" cmake:cmake ninja-build:ninja libasio-dev libgloo-dev
  libspdlog-dev libssl-dev libcli11-dev nlohmann-json3-dev libgtest-dev)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "$(basename "$0")" "$*" >&2
  exit 1
}

have() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

is_met() {
  if [[ $1 == *:* ]]; then
    have "${1#*:}"
  else
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]
  fi
}

# require REQUIREMENT...: installs those that are not met, and says so.
require() {
  local requirement missing=() lacks_program=false
  for requirement in "$@"; do
    is_met "$requirement" && continue
    missing+=("${requirement%%:*}")
    [[ $requirement == *:* ]] && lacks_program=true
  done
  ((${#missing[@]})) || return 0

  if ! have apt-get || ! have dpkg-query; then
    local advice="this is not Debian or Ubuntu, so install your system's equivalents of"
    $lacks_program && die "$advice: ${missing[*]}"
    say "If the build fails: $advice: ${missing[*]}"
    return 0
  fi

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  if ((EUID != 0)); then
    have sudo || die "packages are missing. As root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing missing packages: ${missing[*]}"
  "${apt[@]}" update >&2 || say "apt-get update failed; trying the package lists that are here"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 ||
    die "could not install ${missing[*]} (Ubuntu keeps some of them in 'universe')"
}

# One job per core, as far as memory allows: a compiler that reads Asio can take 1.5 GiB.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local jobs kib file limit
  jobs=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null) || continue
    [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < kib)) && kib=$((limit / 1024))
  done
  ((kib / 1572864 < jobs)) && jobs=$((kib / 1572864))
  echo $((jobs > 1 ? jobs : 1))
}

# build_dir PRESET
build_dir() {
  if [[ $1 == default ]]; then echo "$root/build"; else echo "$root/build-$1"; fi
}

# configure PRESET [CMAKE OPTION...]
configure() {
  [[ $(uname -s) == Linux ]] || die "Manyworld needs Linux"
  local preset=$1 cache generator
  shift
  # A folder that was first configured by hand cannot change its generator.
  cache=$(build_dir "$preset")/CMakeCache.txt
  if [[ -f $cache ]]; then
    generator=$(sed -n 's/^CMAKE_GENERATOR:INTERNAL=//p' "$cache")
    [[ -n $generator ]] && set -- -G "$generator" "$@"
  fi
  say "Configuring $(build_dir "$preset")"
  cmake -S "$root" --preset "$preset" --log-level=WARNING "$@" | sed '/^Preset CMake\|^  [A-Z_]*[:=]\|^$/d' >&2
}

# is_compiled FILE: whether build/ compiles that source, given relative to the project.
is_compiled() { grep -qF "\"file\": \"$root/${1#./}\"" "$root/build/compile_commands.json"; }

has_cuda_headers() { is_compiled src/gpu/cuda/driver.cpp; }

# build PRESET [TARGET...]
build() {
  local preset=$1 jobs
  shift
  jobs=$(job_count)
  say "Building ${*:-everything} with $jobs jobs"
  cmake --build "$(build_dir "$preset")" --parallel "$jobs" --target "${@:-all}" >&2
}
