# The bundle's checks, with the most telling first. `run` defines what this file calls.
# shellcheck shell=bash disable=SC2154  # `run` sets double, short, python and results.

probes=tests/gpu/probes/manyworld_gpu_probes
gpu_tests=tests/gpu/manyworld_gpu_test
conformance=tests/conformance/manyworld_conformance_test
routes=(cuda_ipc nccl staged)

# gtest NAME TIMEOUT PROGRAM FILTER [VARIABLE=VALUE...]
gtest() { check "$1" "$2" most_cases_pass env "${@:5}" "$3" "--gtest_filter=$4"; }

# each_case PREFIX TIMEOUT PROGRAM FILTER [VARIABLE=VALUE...]: a check for each case, which may skip.
each_case() {
  local one cases
  mapfile -t cases < <("$3" --gtest_list_tests "--gtest_filter=$4" |
    awk '/^[^ ]+\.( |$)/ { suite = $1 } /^  / { print suite $1 }')
  ((${#cases[@]})) || gtest "$@"
  for one in "${cases[@]}"; do
    check "$1/$one" "$2" some_case_ends env "${@:5}" "$3" "--gtest_filter=$one"
  done
}

describe_machine() {
  # shellcheck disable=SC2016  # The inner shell expands these.
  check machine/system 60 prints_figures bash -c '
    echo "Bundle $(cat version)"
    echo "$(uname -srm), $(nproc) cores, $(. /etc/os-release && echo "$PRETTY_NAME"), $(getconf GNU_LIBC_VERSION)"
    nvidia-smi --query-gpu=name,driver_version,memory.used,compute_mode,mig.mode.current --format=csv 2>/dev/null
    env | grep -E "^(NCCL|CUDA|GPU_DOUBLE)_" | sort || true'
  gtest machine/gpu 90 $probes 'Machine.*'
  stop_if_failed machine/gpu
}

send_one_message() {
  local route
  for route in "${routes[@]}"; do gtest "message/$route" 90 $probes "*.OneMessageGoesEachWay/$route"; done
  $short || gtest message/strided 200 $gpu_tests 'CopyKernel.AnyLayoutIsCopiedWith*:GpuRoutes.Strided*'
}

# Below the ports that the kernel hands out.
unused_port() {
  local port
  until port=$((20000 + RANDOM % 10000)) && ! grep -qs ":$(printf %04X "$port") " /proc/net/tcp{,6}; do :; done
  echo "$port"
}

# chaos NAME TIMEOUT OPTION...
chaos() { check "$1" "$2" chaos_passes bin/multi_world --backend nccl --chaos --port "$(unused_port)" "${@:3}"; }

kill_and_freeze() {
  if $short; then
    # One kill, and a timeout that no busy machine meets.
    chaos chaos/one 200 --faults 1 --timeout 60 --bytes 64KiB
    gtest in_flight/killed 200 $gpu_tests 'KernelInFlight.*/killed'
    return
  fi
  chaos chaos/two 120
  gtest in_flight/killed 150 $gpu_tests 'KernelInFlight.*/killed'
  gtest in_flight/frozen 150 $gpu_tests 'KernelInFlight.*/frozen'
  # Flat out, so that most faults strike in mid-transfer.
  chaos chaos/fifty 420 --faults 50 --interval 0 --bytes 1MiB
}

probe() {
  local number
  for number in {1..9}; do
    check "probe/S$number" 120 some_case_ends $probes "--gtest_filter=Probe.S${number}_*"
  done
}

# bench CASE OPTION...
bench() {
  if [[ -x bin/manyworld_bench ]]; then
    check "bench/$1" 300 meets_targets bin/manyworld_bench --gpu --case "${1%%/*}" "${@:2}"
  else
    skip "bench/$1" "this bundle was made without the benchmark"
  fi
}

# Every sample starts processes, so the cases with no target get few.
measure() {
  local size name
  if $short; then
    bench throughput --route nccl --bytes 4MiB --rounds 1 --seconds 0.002
    return
  fi
  for size in 4MiB 64MiB; do
    bench "throughput/$size" --route nccl --bytes "$size" --rounds 5
    bench "latency/$size" --route cuda_ipc --system manyworld --bytes "$size" --rounds 5
  done
  for name in crash crash_pause rejoin; do bench "$name" --rounds 5; done
  bench freeze_pause --rounds 3
  bench latency/small --bytes 4,64KiB --rounds 1
  for name in rate all_reduce; do bench "$name" --rounds 1; done
}

# Prints what keeps the checks of torch from running, if anything.
torch_obstacle() {
  local suffix
  [[ -d python ]] || { echo "this bundle was made without the Python module" && return; }
  suffix=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))' 2>/dev/null) ||
    { echo "there is no $python" && return; }
  [[ -f python/manyworld/_core$suffix ]] ||
    { echo "$python is not the version of" python/manyworld/_core.*.so && return; }
  "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || echo "$python has no torch"
}

use_torch() {
  local obstacle allocator device=cuda part parts=(api backend pool)
  obstacle=$(torch_obstacle)
  if $double; then device=cpu; fi
  # Importing torch takes longer than the checks do on the CPU.
  if $short; then parts=("api,backend,pool"); fi
  for part in "${parts[@]}"; do
    if [[ -n $obstacle ]]; then
      skip "torch/$part" "$obstacle"
    else
      check "torch/$part" 300 prints_figures "$python" torch_checks.py "$device" "$part"
    fi
  done
  [[ -z $obstacle && $device == cuda ]] || return 0
  for allocator in backend:cudaMallocAsync expandable_segments:True; do
    check "torch/api/$allocator" 300 prints_figures \
      env "PYTORCH_CUDA_ALLOC_CONF=$allocator" "$python" torch_checks.py cuda api
  done
}

run_the_suites() {
  local route shard many_gpus=()
  if $short; then
    gtest conformance/nccl 300 $conformance '*.EveryDTypeTravels/nccl:*.TagsAreReceivedInAnyOrder/nccl'
    return
  fi
  for route in nccl cuda_ipc staged; do
    for shard in 0 1 2; do
      gtest "conformance/$route/$shard" 300 $conformance "*/$route" GTEST_TOTAL_SHARDS=3 "GTEST_SHARD_INDEX=$shard"
    done
  done
  for route in "${routes[@]}"; do
    gtest "collectives/$route" 400 tests/collectives/manyworld_collectives_test "*/${route}_*"
  done
  gtest copies_without_jit 200 $gpu_tests 'GpuRoutes.Strided*' CUDA_DISABLE_PTX_JIT=1
  gtest serving/buffers 120 tests/serving/manyworld_serving_test 'GpuServing.*'
  check serving/chaos 300 prints_figures bin/manyworld_serving_chaos --requests 300 --kills 4 --freezes 1 --gpu
  gtest demos 200 tests/demos/demo_tests 'GpuDemo.*HealsOnOneGpu'
  # The cases that only the double can run expect several of its GPUs.
  if $double; then many_gpus=(GPU_DOUBLE_DEVICES=8); fi
  each_case gpu 150 $gpu_tests '-KernelInFlight.*' "${many_gpus[@]}"
}

describe_machine
send_one_message
kill_and_freeze
probe
measure
use_torch
run_the_suites
