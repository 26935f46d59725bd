#!/usr/bin/env bash
# Cross-build the extension and run the kernels' tests on emulated CPUs: Arm ones on an x86-64
# machine, x86-64 ones on an Arm machine. docs/platforms.md describes it.
#
#   tests/emulated.sh [PYTEST ARGUMENTS]   arguments replace the usual choice of tests
#   tests/emulated.sh --packages           print the Debian packages that it needs
#
# MACHINE (aarch64 or x86_64), CPUS, PYTHON (a native one) and CROSS_CC override what it picks.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each CPU is listed with the instruction set that qnn must choose on it. They differ only in their
# integer tiles, so all other kernels are tested on one.
case ${MACHINE:-$([ "$(uname -m)" = aarch64 ] && echo x86_64 || echo aarch64)} in
  aarch64)
    machine=aarch64 debian=arm64 others_on=cortex-a72:neon
    cpus="cortex-a72:neon neoverse-n1:neondot max:neoni8mm"
    ;;
  x86_64) machine=x86_64 debian=amd64 others_on=max:avx2 cpus="Nehalem:portable max:avx2" ;;
  *) echo "MACHINE must be aarch64 or x86_64, got $MACHINE" >&2 && exit 2 ;;
esac
packages="qemu-user gcc-${machine/_/-}-linux-gnu libc6-dev-$debian-cross"
if [ "${1-}" = --packages ]; then
  echo "$packages"
  exit
fi
if ! hash "qemu-$machine" "$machine-linux-gnu-gcc" apt-get; then
  echo "This needs Debian and: apt-get install $packages" >&2
  exit 2
fi

python=${PYTHON:-python3}
work=$PWD/build/$machine
root=$work/root

# Unpack Debian's Python for the other architecture. apt gets a state of its own, in which nothing
# is installed, so this needs no privileges and leaves the system alone.
unpack_python() {
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  : >"$work/apt/status"
  local apt=(apt-get -qq -oAPT::Architecture="$debian" -oAPT::Architectures="$debian"
    -oDir::State="$work/apt" -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt"
    -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends \
    python3 libpython3-dev libgomp1 libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
  rm -r "$work/apt"
  # Absolute links would lead to this machine's own files.
  find "$root" -lname '/*' -printf '%l\0%p\0' | while read -rd '' target && read -rd '' link; do
    ln -sfn "$root$target" "$link"
  done
  [ -e "$root/lib" ] || ln -s usr/{lib,lib64} "$root"
}

install_wheels() {
  local pip=("$python" -m pip install --quiet --upgrade --only-binary=:all:)
  "${pip[@]}" --target "$work/tools" setuptools Cython numpy
  "${pip[@]}" --target "$work/site" --python-version "$(version)" \
    --platform "manylinux_2_28_$machine" --platform "manylinux2014_$machine" numpy pytest hypothesis
}

version() { readlink "$root/usr/bin/python3" | sed s/python//; }

# Only qnn's own build runs natively. Its headers come first, before those of the native Python.
build_extension() {
  local include=$root/usr/include cc=${CROSS_CC:-$machine-linux-gnu-gcc}
  PYTHONPATH=$work/tools CC=$cc LDSHARED="$cc -shared" CFLAGS="-DNDEBUG -fwrapv -Wall" \
    CPPFLAGS="-I'$include/python$(version)' -I'$work/site/numpy/_core/include' -idirafter '$include'" \
    SETUPTOOLS_EXT_SUFFIX=.so "$python" setup.py --quiet \
    build --build-lib "$work/lib" --build-temp "$work/objects"
}

# Python takes this launcher for its own executable, so its subprocesses are emulated too. The safe
# path, and pytest's import mode below, put the built package before the one in this folder.
write_launcher() {
  cat >"$work/python" <<END
#!/bin/sh
export PYTHONHOME='$root/usr' PYTHONPATH='$work/lib:$work/site' PYTHONSAFEPATH=1
unset PYTHONDONTWRITEBYTECODE
exec qemu-$machine -L '$root' -0 "\$0" '$root/usr/bin/python3' "\$@"
END
  chmod +x "$work/python"
}

# The isa fixture puts the instruction set in a test's name, and each CPU runs only its own.
test_on() {
  export QEMU_CPU=${1%:*}
  local isa=${1#*:}
  "$work/python" -c "import qnn; assert qnn.isa() == '$isa', f'qnn chose {qnn.isa()}, not $isa'"
  "$work/python" -m pytest -q --import-mode=append -p no:cacheprovider --hypothesis-profile=brief \
    -k "$isa or not (portable or neon or avx)" "${@:2}" | sed -u "s/^/$QEMU_CPU: /"
}

if [ ! -e "$work/python" ]; then
  unpack_python
  install_wheels
  write_launcher
fi
build_extension

tiles=(tests/kernels/test_{every_cpu,convolution,winograd,layer_cases,dynamic}.py)
others=(tests/kernels "${tiles[@]/#/--ignore=}" tests/runtime/test_float_mode.py
  tests/ops/test_{elementwise,pooling,row_operators,movement,on_floats}.py tests/test_tensor.py)
runs=()
for cpu in ${CPUS:-$cpus}; do
  test_on "$cpu" "${@:-${tiles[@]}}" &
  runs+=($!)
done
if [ $# = 0 ]; then
  test_on "$others_on" "${others[@]}" &
  runs+=($!)
fi
status=0
for run in "${runs[@]}"; do wait "$run" || status=1; done
exit $status
