#!/usr/bin/env bash
# in_bare_root.sh BUNDLE ROOT [OPTION OF run...]: runs a bundle on the double, in a minimal system
# of this machine's release that has nothing else of the project's. It makes ROOT once, and needs root.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
bundle=$1 system=$2
shift 2

if [[ ! -f $system/complete ]]; then
  # shellcheck source=/dev/null
  release=$(source /etc/os-release && echo "$VERSION_CODENAME")
  # shellcheck disable=SC2016  # apt expands it.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $release" | sed -n 1p)
  debootstrap --variant=minbase "$release" "$system" "$mirror"
  touch "$system/complete"
fi
rm -rf "$system/opt/bundle" "$system/opt/results"
cp -r "$bundle" "$system/opt/bundle"

# Its mounts and processes end with it, and its network has nothing but loopback.
# shellcheck disable=SC2016  # The inner shell expands these.
unshare --mount --net --pid --fork --kill-child --mount-proc="$system/proc" sh -c '
  ip link set lo up && mount -t tmpfs shm "$0/dev/shm" &&
    env -i PATH=/usr/sbin:/usr/bin chroot "$0" /opt/bundle/run --double --seconds 86400 "$@" /opt/results
' "$system" "$@"
