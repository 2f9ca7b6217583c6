#!/usr/bin/env bash
# Runs the whole study on a throwaway cluster of four guarded sites, and saves its tables and figures.
#   examples/study/run.sh [FOLDER]
set -euo pipefail
here=$(dirname "$0") out=${1:-build/study}

sites=()
for site in north south east west; do sites+=(--site "$site=$here/$site"); done
exec 3< <(exec plait up --port 0 --policy guarded --log-level error "${sites[@]}" \
  2> >(grep -v "^Plait is up" >&2))
cluster=$!
trap 'kill $cluster 2> /dev/null && wait $cluster' EXIT
# Once it is up, the cluster prints a line that exports its address and its token.
read -r exports <&3
eval "$exports"

plait datasets add patients "$here/patients.yaml" > /dev/null
for job in table1 curves cox; do
  plait run "$here/$job.yaml" --out "$out/$job"
  echo
done
