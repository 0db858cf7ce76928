#!/usr/bin/env bash
# Builds fxq against torch's aarch64 wheel on an x86-64 Debian 12 host, and tests it under qemu.
#
#   scripts/try-arm-package.sh [FOLDER [PYTEST_ARGUMENT...]]
#
# Everything lands in FOLDER (default build/arm-package), and a second run reuses it. QEMU_CPU
# is neoverse-n1 (the default) or a64fx, and JOBS the number of compilers. See docs/arm.md.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(realpath -m "${1:-$root/build/arm-package}")
(($#)) && shift
sysroot=$work/sysroot
python=$work/python
export QEMU_CPU=${QEMU_CPU:-neoverse-n1}

require_tools() {
  for tool in aarch64-linux-gnu-g++ qemu-aarch64-static apt-get dpkg-deb cmake ninja python3; do
    command -v "$tool" > /dev/null && continue
    echo "$tool is missing. On Debian 12:" >&2
    echo "  apt-get install g++-aarch64-linux-gnu qemu-user-static cmake ninja-build python3-pip" >&2
    exit 1
  done
}

# apt gets its own state and an empty list of installed packages, so it fetches every dependency
# and the host never learns of a second architecture.
fetch_python() {
  local state=$work/apt
  mkdir -p "$state/lists/partial" "$state/archives/partial" "$sysroot"
  touch "$state/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$sysroot"; done
}

# The aarch64 torch is a CUDA build and does not import without NVIDIA's libraries, so it comes
# with all its dependencies.
fetch_wheels() {
  local platforms=(--platform manylinux2014_aarch64)
  for glibc in {17..36}; do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
  python3 -m pip install --quiet --upgrade --target "$work/site" --only-binary :all: \
    --python-version 3.11 "${platforms[@]}" \
    "$(grep '^torch==' "$root/requirements-dev.txt")" numpy safetensors tqdm pybind11 pytest hypothesis
}

once() {
  [[ -e $work/$1.done ]] && return
  "$1"
  touch "$work/$1.done"
}

# qemu passes the host's /proc/cpuinfo through, and `import torch` crashes on an x86 one. A file in
# the sysroot takes the place of the host's, for emulated programs only.
describe_cpu() {
  local maker part registers=$sysroot/sys/devices/system/cpu/cpu0/regs/identification
  case $QEMU_CPU in
    neoverse-n1) maker=41 part=d0c ;;
    a64fx) maker=46 part=001 ;;
    *) echo "QEMU_CPU must be neoverse-n1 or a64fx, not $QEMU_CPU" >&2 && exit 1 ;;
  esac
  mkdir -p "$sysroot/proc" "$registers"
  echo "0x00000000${maker}0f${part}0" > "$registers/midr_el1"
  for ((cpu = 0; cpu < $(nproc --all); ++cpu)); do
    printf '%s\t: %s\n' processor "$cpu" Features 'fp asimd' 'CPU implementer' "0x$maker" \
      'CPU architecture' 8 'CPU variant' 0x0 'CPU part' "0x$part" 'CPU revision' 0
    echo
  done > "$sysroot/proc/cpuinfo"
}

# -0 makes the wrapper sys.executable, so that child interpreters are emulated too.
write_python_wrapper() {
  cat > "$python" << END
#!/bin/sh
export PYTHONHOME="$sysroot/usr" PYTHONPATH="$work/package:$work/site" PYTHONNOUSERSITE=1
exec qemu-aarch64-static -L "$sysroot" -0 "$python" "$sysroot/usr/bin/python3.11" "\$@"
END
  chmod +x "$python"
}

build_package() {
  # Debian's pyconfig.h includes the real one by its path under /usr/include.
  cmake -S "$root" -B "$work/build" -G Ninja --toolchain "$root/tests/native/aarch64.cmake" \
    -DCMAKE_BUILD_TYPE=Release -DFXQ_WARNINGS_AS_ERRORS=ON \
    -DCMAKE_CXX_FLAGS="-idirafter $sysroot/usr/include" \
    -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$sysroot/usr/include/python3.11" \
    -Dpybind11_DIR="$work/site/pybind11/share/cmake/pybind11"
  cmake --build "$work/build" --parallel "${JOBS:-2}"

  rm -rf "$work/package"
  mkdir -p "$work/package/fxq-0.dist-info"
  cp -r "$root/python/fxq" "$work/package"
  cmake --install "$work/build" --prefix "$work/package"
  # fxq reads its version from the metadata that pip would have written.
  printf 'Metadata-Version: 2.1\nName: fxq\nVersion: 0\n' > "$work/package/fxq-0.dist-info/METADATA"
}

run_tests() {
  cd "$root"
  # Threads that spin while they wait take the cores from the emulator.
  export OMP_WAIT_POLICY=passive
  "$python" -c "
import platform, torch, fxq
print(platform.machine(), 'torch', torch.__version__)
print('engines:', *fxq.engines())
print('instruction sets:', *fxq.ops.native.instruction_sets())
assert fxq.engines()[0] == 'qnnpack'"
  (($#)) || set -- tests/ops tests/observers tests/passes/test_patterns.py
  "$python" -m pytest -o "cache_dir=$work/pytest-cache" "$@"
}

require_tools
mkdir -p "$work"
describe_cpu
once fetch_python
once fetch_wheels
write_python_wrapper
build_package
run_tests "$@"
