#!/usr/bin/env bash
# Builds fxq's aarch64 wheel on an x86-64 Debian 12 host, installs it, and uses it under qemu.
#
#   scripts/try-arm-package.sh [FOLDER [PYTEST_ARGUMENT...]]
#
# Everything lands in FOLDER (default build/arm-package), and a second run reuses it. The wheel has
# the bindings of FXQ_TORCH (all), and runs beside each minor version in TORCHES (the oldest and the
# newest of them). QEMU_CPU is neoverse-n1 (the default) or a64fx. See docs/arm.md.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(realpath -m "${1:-$root/build/arm-package}")
(($#)) && shift
sysroot=$work/sysroot
python=$work/env/bin/python
export PATH=$PATH:$root/.venv/bin FXQ_BUILD_CACHE=${FXQ_BUILD_CACHE:-$root/build/bindings}
export QEMU_CPU=${QEMU_CPU:-neoverse-n1}

require_tools() {
  for tool in aarch64-linux-gnu-g++ qemu-aarch64-static apt-get dpkg-deb cmake ninja uv auditwheel; do
    command -v "$tool" > /dev/null && continue
    echo "$tool is missing. On Debian 12:" >&2
    echo "  apt-get install g++-aarch64-linux-gnu qemu-user-static, and make build" >&2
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

# -0 makes the wrapper sys.executable, so that Python takes it for a virtual environment's, and
# child interpreters are emulated too.
write_environment() {
  mkdir -p "$work/env/bin"
  printf 'home = %s\ninclude-system-site-packages = false\n' "$sysroot/usr/bin" > "$work/env/pyvenv.cfg"
  cat > "$python" << END
#!/bin/sh
exec qemu-aarch64-static -L "$sysroot" -0 "$python" "$sysroot/usr/bin/python3.11" "\$@"
END
  chmod +x "$python"
}

install() { uv pip install --quiet --python "$python" "$@"; }

# Python runs emulated, so that the wheel gets its tags. CMake and the compilers are the host's.
build_wheel() {
  install build scikit-build-core
  rm -rf "$work/built" "$work/dist"
  # Debian's pyconfig.h includes the real one by its path under /usr/include.
  CXX=aarch64-linux-gnu-g++ CXXFLAGS="-idirafter $sysroot/usr/include" FXQ_TORCH=${FXQ_TORCH:-all} \
    CMAKE_TOOLCHAIN_FILE=$root/tests/native/aarch64.cmake \
    "$python" -m build --wheel --no-isolation --skip-dependency-check --outdir "$work/built" \
    -Cbuild-dir="$work/cmake" "$root"
  LD_LIBRARY_PATH=$sysroot/usr/lib/aarch64-linux-gnu:$sysroot/lib/aarch64-linux-gnu \
    python3 "$root/scripts/repair_wheel.py" "$work"/built/*.whl "$work/dist"
}

use_wheel() {
  echo "== torch $1"
  install "torch==$1.*"
  shift
  install --reinstall-package fxq "$work"/dist/*.whl
  # Threads that spin while they wait take the cores from the emulator.
  export OMP_WAIT_POLICY=passive
  "$python" -I "$root/tests/installed.py"
  (($#)) || return 0
  install pytest pytest-xdist hypothesis
  (cd "$root" && "$python" -m pytest -o "cache_dir=$work/pytest-cache" "$@")
}

require_tools
mkdir -p "$work"
describe_cpu
once fetch_python
write_environment
build_wheel
ends=$(ls -v "$work/cmake/bindings" | sed -n 's/^torch//; 1p; $p' | uniq)
for torch in ${TORCHES:-$ends}; do use_wheel "$torch" "$@"; done
