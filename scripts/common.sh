# What the scripts share: installing missing packages, sizing the build, and configuring it.
# shellcheck shell=bash

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")

# A requirement is a Debian package, or PACKAGE:PROGRAM if that program will do from any source.
# shellcheck disable=SC2034  # The scripts that source this file use it.
build_requirements=("g++:${CXX:-c++}" cmake:cmake ninja-build:ninja libasio-dev libgloo-dev
  libboost-dev libspdlog-dev libssl-dev libcli11-dev nlohmann-json3-dev libgtest-dev)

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

  ((EUID == 0)) || have sudo || die "packages are missing. As root, run: apt-get install ${missing[*]}"
  say "Installing missing packages: ${missing[*]}"
  apt_as_root update || say "apt-get update failed; trying the package lists that are here"
  apt_as_root install -y --no-install-recommends "${missing[@]}" ||
    die "could not install ${missing[*]} (Ubuntu keeps some of them in 'universe')"
}

apt_as_root() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" "$@" >&2
}

# require_clang_sanitizers COMPILER: their runtimes, and what puts names into their reports.
require_clang_sanitizers() {
  require "clang:$1" llvm:llvm-symbolizer
  require_clang_runtime "$1"
}

# require_clang_runtime COMPILER: the libraries and headers of that clang's sanitizers.
require_clang_runtime() {
  [[ -d $("$1" -print-resource-dir)/lib ]] ||
    require "libclang-rt-$("$1" -dumpversion | cut -d. -f1)-dev"
}

# make_venv PREFIX: replaces whatever is there with an empty virtual environment.
make_venv() {
  require python3:python3
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "the Python package needs Python 3.11 or later as python3"
  python3 -c 'import ensurepip' 2>/dev/null || require python3-venv
  [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    require python3-dev
  say "Making $1 for Python's packages; torch takes several gigabytes"
  rm -rf "$1"
  python3 -m venv "$1"
}

pip_install() {
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# Sets `python` and `python_options`, and exports MANYWORLD_TORCH_ENV, which is build-env/ unless
# the caller has named a prefix with Python and torch.
find_python_env() {
  export MANYWORLD_TORCH_ENV=${MANYWORLD_TORCH_ENV:-$root/build-env}
  python=$MANYWORLD_TORCH_ENV/bin/python
  # CMake must forget what it found, since a remade prefix can have another Python at the same path.
  # shellcheck disable=SC2034  # The scripts that source this file use it.
  python_options=('-U_Python_*' '-UNB_*' -Unanobind_DIR
    -DMANYWORLD_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$python")
}

# The same, and installs what is missing there. build-env/ gets PyPI's newest torch, which is what
# users get. A prefix that the caller has named keeps its own.
require_python_env() {
  find_python_env
  if [[ $MANYWORLD_TORCH_ENV == "$root/build-env" ]]; then
    if [[ ! -f $MANYWORLD_TORCH_ENV/pyvenv.cfg ]] || ! "$python" -c 'import pip' 2>/dev/null; then
      make_venv "$MANYWORLD_TORCH_ENV"
    fi
    pip_install --upgrade torch
  elif ! "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; then
    die "MANYWORLD_TORCH_ENV is $MANYWORLD_TORCH_ENV, which has no bin/python with torch"
  fi
  pip_install --requirement "$root/python/requirements-dev.txt"
  say "Using torch $("$python" -c 'import importlib.metadata as m; print(m.version("torch"))')"
}

# require_older_torch PREFIX VERSION: a virtual environment with the last patch of that release, and
# with the Python that the package is built for.
require_older_torch() {
  [[ $("$1/bin/python" -V 2>/dev/null) == "$("$python" -V)" ]] || "$python" -m venv --clear "$1"
  local python=$1/bin/python
  pip_install --no-compile --upgrade "torch==$2.*" numpy pytest
}

vllm_python=$root/build-vllm-env/bin/python

# Makes build-vllm-env/, with the release of vLLM that the connector is tested with. The wheel is for
# CUDA, so it goes in without the dependencies that only a GPU needs.
require_vllm_env() {
  local python=$vllm_python needed
  local unneeded='extra ==|^(torchaudio|torchcodec|PyNv|flashinfer|tilelang|nvidia-|nvtx|fastsafe'
  unneeded+='|instanttensor|quack-|tokenspeed-|humming-)'
  "$python" -c 'import pip' 2>/dev/null || make_venv "$root/build-vllm-env"
  pip_install --no-compile --no-deps vllm==0.36.0
  mapfile -t needed < <("$python" -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' |
    grep -Ev "$unneeded")
  pip_install --no-compile --no-warn-conflicts pytest "${needed[@]}"
}

conda_cache=$root/build-conda

# install_from_conda PREFIX PACKAGE...: does nothing if it has made that prefix with those packages.
install_from_conda() {
  [[ $(cat "$1/packages" 2>/dev/null) != "${*:2}" ]] || return 0
  have micromamba || die "this needs micromamba on the PATH, to install ${*:2}"
  say "Installing ${*:2}"
  rm -rf "$1"
  micromamba create --quiet --yes --no-rc --root-prefix "$conda_cache" --override-channels \
    --channel conda-forge --prefix "$@" >&2
  echo "${*:2}" >"$1/packages"
}

# make_bare_root FOLDER [RELEASE]: a minimal Debian, by default of this release. It is made once.
make_bare_root() {
  local own mirror
  [[ ! -f $1/complete ]] || return 0
  require debootstrap:debootstrap
  # shellcheck source=/dev/null
  own=$(source /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016  # apt expands it.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $own" | sed -n 1p)
  PATH=$PATH:/usr/sbin:/sbin debootstrap --variant=minbase "${2:-$own}" "$1" "$mirror" >&2
  touch "$1/complete"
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

# compiled_as FILE: the file that build/ compiles for that source, which is given relative to the
# project: itself, or the unity source that includes it. Nothing if it is not compiled.
compiled_as() {
  local source=$root/${1#./} units
  mapfile -t units < <(sed -n 's/^  "file": "\(.*\)",\?$/\1/p' "$root/build/compile_commands.json")
  if [[ " ${units[*]} " == *" $source "* ]]; then
    echo "$source"
  else
    printf '%s\0' "${units[@]}" | grep -z /Unity/ | xargs -0r grep -lF "\"$source\"" | sed -n 1p || true
  fi
}

has_cuda_headers() { [[ -n $(compiled_as src/gpu/cuda/driver.cpp) ]]; }

# build PRESET [TARGET...]
build() {
  local preset=$1 jobs
  shift
  jobs=$(job_count)
  say "Building ${*:-everything} with $jobs jobs"
  cmake --build "$(build_dir "$preset")" --parallel "$jobs" --target "${@:-all}" >&2
}
