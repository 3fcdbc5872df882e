#!/usr/bin/env bash
# Installs the wheels of dist/ under each Python, in a minimal Debian 13 with no compiler, and uses them.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/common.sh"
export PATH=$PATH:/usr/sbin:/sbin
system=$root/build-wheel/bare-root

# inside COMMAND...: its mounts and processes end with it, and its network has nothing but loopback.
inside() {
  # shellcheck disable=SC2016  # The inner shell expands these.
  unshare --mount --net --pid --fork --kill-child --mount-proc="$system/proc" sh -c '
    ip link set lo up && env -i PATH="$1/bin:/usr/bin" "$(command -v chroot)" "$0" timeout 600 sh -ec "$2"
  ' "$system" "$prefix" "$*"
}

require iproute2:ip
make_bare_root "$system" trixie
rm -rf "$system/opt/dist"
cp -r "$root/dist" "$root/tests/wheel/with_torch.py" "$system/opt/"

for version in 3.11 3.12 3.15; do
  prefix=/opt/python-$version python=$system/opt/python-$version/bin/python
  install_from_conda "$system$prefix" "python=$version" pip
  pip_install --no-compile numpy torch
  install="python -m pip --quiet --disable-pip-version-check install --root-user-action=ignore"
  install+=" --no-index --no-deps --force-reinstall"

  started=$SECONDS
  inside "$install --find-links /opt/dist manyworld"
  say "Python $version: installed in $((SECONDS - started)) s"
  inside "python -m manyworld.demo; python -m manyworld.demo --backend gloo"
  inside "MANYWORLD_TOKEN=secret manyworld run -n 2 -- python /opt/with_torch.py"

  abi=$([[ $version == 3.11 ]] && echo cp311 || echo abi3)
  inside "$install /opt/dist/*-$abi-manylinux_2_28_*.whl; python -m manyworld.demo"
  refusal=$(inside "! python -m manyworld.demo --backend gloo" 2>&1)
  [[ $refusal == *"the gloo backend cannot be loaded"* ]] || die "unexpected: $refusal"
done
