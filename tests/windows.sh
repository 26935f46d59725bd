#!/usr/bin/env bash
# Cross-build a wheel for Windows x86-64, install it in conda-forge's Windows Python, and test it
# under Wine.
#
#   tests/windows.sh [PYTEST ARGUMENTS]   arguments replace the usual choice of tests
#   tests/windows.sh --packages           print the Debian packages that it needs
#
# PYTHON names a native Python with pip. The Windows one gets the same version.
set -euo pipefail
cd "$(dirname "$0")/.."

packages="wine wine64 gcc-mingw-w64-x86-64-posix"
if [ "${1-}" = --packages ]; then
  echo "$packages"
  exit
fi
cc=x86_64-w64-mingw32-gcc-posix
if ! hash wine $cc micromamba; then
  echo "This needs micromamba, and Debian with: apt-get install $packages" >&2
  exit 2
fi

python=${PYTHON:-python3}
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
work=$PWD/build/windows
site=$work/python/Lib/site-packages
# Wine's own C runtime lacks functions that NumPy needs. Mono and Gecko would ask to be installed.
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
trap 'wineserver --kill || true' EXIT

# Python under Wine cannot start with a plain file as a standard stream.
windows_python() { : | wine "$work/python/python.exe" "$@" 2>&1 | cat; }

set_up() {
  micromamba create -qy -p "$work/python" --platform win-64 -c conda-forge "python=$version"
  "$python" -m pip install --quiet --upgrade --only-binary=:all: --target "$site" \
    --platform win_amd64 pip numpy pytest colorama hypothesis \
    ai-edge-litert matplotlib onnx onnxruntime pillow tflite
  winecfg -v win10
  touch "$work/ready"
}

# Setuptools takes itself for a Linux build. The Windows headers come before the native ones.
build_wheel() {
  cat >"$work/setup.cfg" <<END
[build]
build_base = $work/build
[build_ext]
libraries = python${version/./}
library_dirs = $work/python/libs
[bdist_wheel]
plat_name = win_amd64
END
  rm -rf "$work"/*.whl "$work/build"
  CC=$cc LDSHARED="$cc -shared" CFLAGS="-DNDEBUG -Wall" \
    CPPFLAGS="-I'$work/python/include' -I'$site/numpy/_core/include'" \
    SETUPTOOLS_EXT_SUFFIX=.cp${version/./}-win_amd64.pyd DIST_EXTRA_CONFIG=$work/setup.cfg \
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
}

[ -e "$work/ready" ] || set_up
build_wheel
windows_python -m pip install --quiet --no-index --no-deps --force-reinstall \
  --no-warn-script-location "Z:$(echo "$work"/*.whl)"

# The safe path, and pytest's import mode, put the installed package before the one in this folder.
# Hypothesis is slow under Wine, and Linux has tried its other examples.
test_windows() {
  PYTHONSAFEPATH=1 windows_python -m pytest -q --import-mode=append -p no:cacheprovider \
    --hypothesis-profile=brief "$@"
}
if [ $# != 0 ]; then
  test_windows "$@"
  exit
fi
# The saved models run on every instruction set, and the other tests on one of each width.
chosen=(-k "every_cpu or not (portable or avxvnni or avx512bw)")
test_windows "${chosen[@]}" tests/kernels &
test_windows "${chosen[@]}" tests/ops tests/cli tests/test_images.py \
  tests/formats/test_qnn_file.py || status=1
wait $! && exit ${status:-0}
