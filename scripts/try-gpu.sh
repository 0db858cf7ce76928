#!/usr/bin/env bash
# Builds fxq beside the torch that $PYTHON already has, and tests and times it on the GPU.
#
#   scripts/try-gpu.sh [build] [test] [bench] [calibrate]      (all, if none is named)
#
# It needs no network, and installs nothing: the build lands in build/gpu. DEVICE=cpu rehearses it
# on a machine without a GPU. See docs/gpu.md.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(command -v "${PYTHON:-python3}")
device=${DEVICE:-cuda}
site=$PWD/build/gpu/site
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

fail() {
  echo "$1" >&2
  exit 1
}

check_machine() {
  command -v cmake > /dev/null || fail "cmake is missing."
  for package in torch torchvision numpy safetensors tqdm pytest hypothesis; do
    "$python" -c "import importlib.util as u; exit(not u.find_spec('$package'))" ||
      fail "$python has no $package. Install it, or set PYTHON to one that has it."
  done
  "$python" -c "import torch; torch.zeros(1, device='$device')" 2> /dev/null ||
    fail "This torch cannot use the device '$device'. DEVICE=cpu rehearses without a GPU."
}

build() {
  cmake -S . -B build/gpu/cmake -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python"
  FXQ_TORCH='' cmake --build build/gpu/cmake --parallel "${JOBS:-$(nproc)}"
  rm -rf "$site"
  mkdir -p "$site/fxq.dist-info"
  cp -r python/fxq python/fxq_binding "$site"
  cmake --install build/gpu/cmake --prefix "$site"
  sed -n 's/^version = "\(.*\)"/Name: fxq\nVersion: \1/p' pyproject.toml > "$site/fxq.dist-info/METADATA"
}

# These run each case on the GPU if there is one.
test() {
  "$python" -m pytest tests/observers/test_fake_quantize.py tests/ops/test_devices.py \
    tests/ops/test_round_weights.py tests/api/test_other_devices.py tests/gpu
}

bench() {
  "$python" -m bench --device "$device" --only observers fake-quantize training
  "$python" -c "import transformers" 2> /dev/null || fail "$python has no transformers."
  "$python" -m bench --device "$device" --only low-bit-training gpu-training
}

calibrate() {
  "$python" -c "import transformers" 2> /dev/null || fail "$python has no transformers."
  "$python" -m bench --device "$device" --only checkpoint
}

(($#)) || set -- build test bench calibrate
for step in "$@"; do
  [[ $step =~ ^(build|test|bench|calibrate)$ ]] || fail "'$step' is not one of build, test, bench and calibrate."
done
check_machine
for step in "$@"; do "$step"; done
