#!/usr/bin/env bash
# short_form_test.sh BUILD [PYTHON]: bundles that build, moves the bundle, and runs its short form.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$(dirname "$0")/../../../scripts/gpu-bundle" --from "$1" --to "$folder/made"
bundle="$folder/another path"
mv "$folder/made" "$bundle"
PYTHON=${2:-python3} "$bundle/run" --double --short "$folder/results"

set -x
for library in libmanyworld libcuda libnccl; do
  grep -q ": $bundle/.*/$library\.so\|: $bundle/lib/$library\.so" "$folder/results/figures.txt"
done
grep -qP '^conformance/nccl\tpassed\t.* 0 skipped$' "$folder/results/results.tsv"
if [[ -d $bundle/python ]] && "$2" -c 'import importlib.util as u; exit(not u.find_spec("torch"))'; then
  grep -qP '^torch/.*\tpassed\t' "$folder/results/results.tsv"
fi
[[ -z $(find "$bundle" -name 'libc.so*' -o -name 'libibverbs*') ]]
