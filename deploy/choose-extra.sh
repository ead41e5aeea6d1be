#!/bin/sh
# Prints the extra that suits this machine's driver and cards: cuda13, cuda12, or nothing.
# The reason goes to stderr.

choose() {
  echo "warmpix: $2; to override, run make with CUDA=cuda13, CUDA=cuda12 or CUDA=" >&2
  echo "$1"
  exit
}

query() { # the lowest whole number among the cards' answers, once `sed $2` has had them
  nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null |
    sed -E "$2" | grep -Ex '[0-9]+' | sort -n | head -n 1
}

command -v nvidia-smi >/dev/null || choose "" "no GPU support, as there is no nvidia-smi"

report=$(nvidia-smi 2>&1)
series=$(echo "$report" | sed -nE 's/.*CUDA (UMD )?Version *: *([0-9]+).*/\2/p' | head -n 1)
if [ -z "$series" ]; then
  release=$(query driver_version 's/\..*//')
  [ -n "$release" ] ||
    choose "" "NO GPU SUPPORT, as nvidia-smi names no driver: $(echo "$report" | head -n 1)"
  series=$((release >= 580 ? 13 : release >= 525 ? 12 : 11))
fi
[ "$series" -ge 12 ] ||
  choose "" "NO GPU SUPPORT, as the driver has only CUDA $series; update it to 525 or later"

arch=$(query compute_cap 's/\.//')
if [ "${arch:-75}" -lt 75 ]; then
  choose cuda12 "using cuda12, as CUDA 13 does not compile for a card of sm_$arch"
fi
extra=cuda$((series > 12 ? 13 : 12))
choose "$extra" "using $extra, as the driver has CUDA $series"
