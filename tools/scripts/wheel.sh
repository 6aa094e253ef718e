# shellcheck shell=bash
# ./run wheel and ./run test wheel: one manylinux wheel without torch, for all Pythons. Needs setup.sh.

: "${root:?the top of the source tree}"

supported_pythons=(3.10 3.11 3.12 3.13 3.14 3.15)
wheel_venv=$root/build/wheel-venv

# Prints a tag such as cp312. Fails for an interpreter that has no headers, or no GIL.
tag_of_python() {
  "$1" -c 'import os, sys, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h") and not sys.abiflags
print("cp%d%d" % sys.version_info[:2])' 2>/dev/null
}

# choose_pythons [PYTHON...]: fills the caller's `pythons`, by default with one of each supported version.
choose_pythons() {
  local version python candidates
  for python; do
    tag_of_python "$python" >/dev/null || fail "$python is not a CPython that has its headers and the GIL"
    pythons+=("$(realpath --no-symlinks "$(command -v "$python")")")
  done
  (($# == 0)) || return 0
  for version in "${supported_pythons[@]}"; do
    mapfile -t candidates < <(type -aP "python$version")
    for python in "${candidates[@]}" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/"python$version"; do
      if tag_of_python "$python" >/dev/null; then pythons+=("$python") && continue 2; fi
    done
    echo "run: no python$version with its headers is on PATH or in pyenv, so the wheel leaves it out" >&2
  done
  ((${#pythons[@]} > 0)) || fail "the wheel needs a Python with its headers, as from Debian's python3-dev"
}

# need_wheel_venv PYTHON: the tools, in an environment of their own, which has no torch.
need_wheel_venv() {
  local wanted
  mapfile -t wanted < <(grep -E '^(apache-tvm-ffi|libucx|pybind11|pytest|scikit-build)' tools/scripts/requirements.txt)
  wanted+=('auditwheel>=6.8' patchelf uv wheel)
  if is_recorded "$wheel_venv/.installed" "$1 ${wanted[*]}"; then return; fi
  echo "run: installing the wheel's tools into $wheel_venv"
  "$1" -m venv --clear "$wheel_venv"
  "$wheel_venv/bin/python" -m pip --disable-pip-version-check install --quiet "${wanted[@]}"
  echo "$1 ${wanted[*]}" >"$wheel_venv/.installed"
}

# build_wheel PYTHON...: leaves the wheel in build/wheel-parts/final/, and a copy in dist/.
build_wheel() {
  local parts=$root/build/wheel-parts python tags others plugin
  need_toolchain
  need_wheel_venv "$1"
  tags=$(for python; do tag_of_python "$python"; done | sort -u | paste -sd .)
  others=$(IFS=';' && echo "${*:2}")
  export PATH=$wheel_venv/bin:$PATH
  rm -rf "$parts"
  mkdir -p "$parts/final" dist

  # With the other builds' name for the compiler, ccache serves all but the extensions from theirs.
  TENSORWAY_BUILD_TORCH=OFF CXX=${CXX:-c++} CCACHE_BASEDIR=$root CMAKE_BUILD_PARALLEL_LEVEL=$(job_count) \
    python -m pip --disable-pip-version-check wheel --verbose --no-build-isolation --no-deps \
    --wheel-dir "$parts/built" --config-settings={build-dir=build/wheel,cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache} \
    --config-settings=cmake.define.TENSORWAY_{BUNDLE_LIBRARIES=OFF,"OTHER_PYTHONS=$others"} . 2>&1 |
    sed -uE '/-- (Installing|Up-to-date|Set [a-z -]*runtime path)/d'
  wheel tags --remove --python-tag "$tags" --abi-tag "$tags" "$parts"/built/*.whl >/dev/null

  # Only plugins use these, and each must be the host's own: its driver, its torch's NCCL, its network's UCX.
  auditwheel repair --exclude={libcuda.so.1,libnccl.so.2,'libuc[pst].so.0'} --wheel-dir "$parts/repaired" \
    "$parts"/built/*.whl
  # auditwheel gives every file an RPATH, which would hide a UCX or NCCL in LD_LIBRARY_PATH. This makes it a RUNPATH.
  wheel unpack --dest "$parts/files" "$parts"/repaired/*.whl >/dev/null
  for plugin in "$parts"/files/*/tensorway/lib/tensorway/*.so; do
    patchelf --set-rpath "$(patchelf --print-rpath "$plugin")" "$plugin"
  done
  wheel pack --dest-dir "$parts/final" "$parts"/files/* >/dev/null
  cp "$parts"/final/*.whl dist
  echo "run: made dist/$(basename "$parts"/final/*.whl)"
}

# make_wheel [PYTHON...]
make_wheel() {
  local pythons=()
  choose_pythons "$@"
  prepare build_wheel "${pythons[@]}"
}

# test_wheel [ARG...]: ARG goes to pytest.
test_wheel() {
  local pythons=()
  choose_pythons
  prepare build_wheel "${pythons[@]}"
  cd "$root" || return
  PATH=$wheel_venv/bin:$PATH WHEEL=$(echo "$root"/build/wheel-parts/final/*.whl) \
    WHEEL_PYTHONS=$(IFS=: && echo "${pythons[*]}") python -m pytest tests/wheel "$@"
}
