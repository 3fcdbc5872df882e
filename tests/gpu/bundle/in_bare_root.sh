#!/usr/bin/env bash
# in_bare_root.sh BUNDLE ROOT [OPTION OF run...]: runs a bundle on the double, in a minimal system
# of this machine's release that has nothing else of the project's. It makes ROOT once, and needs root.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/../../../scripts/common.sh"
export PATH=$PATH:/usr/sbin:/sbin
bundle=$1 system=$2
shift 2

make_bare_root "$system"
rm -rf "$system/opt/bundle" "$system/opt/results"
cp -r "$bundle" "$system/opt/bundle"

# Its mounts and processes end with it, and its network has nothing but loopback.
# shellcheck disable=SC2016  # The inner shell expands these.
unshare --mount --net --pid --fork --kill-child --mount-proc="$system/proc" sh -c '
  ip link set lo up && mount -t tmpfs shm "$0/dev/shm" &&
    env -i PATH=/usr/sbin:/usr/bin chroot "$0" /opt/bundle/run --double --seconds 86400 "$@" /opt/results
' "$system" "$@"
