#!/usr/bin/env bash
# Installs fxq as a user would, each way in a new environment outside the checkout, and uses it.
#
#   scripts/try-install.sh [wheel] [sdist] [git] [beside]      (all four, if none is named)
#
# wheel and sdist take what `make wheel` left in dist/, and git and beside take the last commit.
# beside first installs $TORCH, and then also runs the core tests with it. See docs/install.md.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

install() { "$work/env/bin/python" -m pip install --quiet "$@"; }
torch_version() { env/bin/python -c "import importlib.metadata as m; print(m.version('torch'))"; }

# Not every build of torch has a torchvision to match.
core_tests() {
  grep -rLE '^(import|from) (timm|torchvision|transformers|examples)' --include 'test_*.py' tests
}

wheel() {
  install --only-binary :all: "$root"/dist/*.whl
}

sdist() {
  install "$root"/dist/*.tar.gz
}

git() {
  install "git+file://$root"
}

beside() {
  install "${TORCH:-torch==2.13.0}" scikit-build-core pybind11 ninja
  local before
  before=$(torch_version)
  command git clone --quiet "$root" source
  (cd source && PATH=$work/env/bin:$PATH install --no-build-isolation '.[onnx]')
  [[ $(torch_version) == "$before" ]] || { echo "pip replaced torch $before." >&2 && exit 1; }
  install hypothesis matplotlib onnxruntime pytest pytest-xdist
  (cd source && core_tests | OMP_WAIT_POLICY=passive xargs ../env/bin/python -m pytest --quiet \
    --numprocesses 2 --dist loadgroup)
}

(($#)) || set -- wheel sdist git beside
for way in "$@"; do
  [[ $way =~ ^(wheel|sdist|git|beside)$ ]] || {
    echo "'$way' is not one of wheel, sdist, git and beside." >&2 && exit 1
  }
done
for way in "$@"; do
  echo "== $way"
  rm -rf env source
  "${PYTHON:-python3}" -m venv env
  "$way"
  # With no PATH, there is no compiler to fall back on.
  PATH='' env/bin/python -I "$root/tests/installed.py"
done
