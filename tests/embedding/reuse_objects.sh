#!/bin/sh
# A compiler launcher that spares the add_subdirectory test minutes of compiling the library again.
# A file that the outer build has compiled is only preprocessed, which still proves that its
# includes are found, and then gets the outer build's object. Any other file is compiled.
# With MANYWORLD_ONLY_COPY set, it is not even preprocessed.
# Usage: reuse_objects.sh OUTER_BUILD INNER_BUILD COMPILER ARGUMENT...
set -eu

outer=$1
inner=$2
shift 2

object=
previous=
for argument in "$@"; do
  [ "$previous" = -o ] && object=$argument
  previous=$argument
done

relative=$(realpath -m --relative-base="$inner" "$object")
case $relative in /*) exec "$@" ;; esac
[ -f "$outer/$relative" ] || exec "$@"
[ -n "${MANYWORLD_ONLY_COPY:-}" ] || "$@" -E
cp "$outer/$relative" "$object"
