# shellcheck shell=bash
# The set-up behind ./run: system packages, the virtual environment and the build trees. Every step is
# cheap when it has nothing to do, and records its success last, so an interrupted one is simply redone.

: "${root:?the top of the source tree}"
venv=$root/.venv
docs_venv=$root/build/docs-venv
torch_requirement='torch==2.11.*'

fail() {
  echo "run: $*" >&2
  exit 1
}

# alone LOCK STEP...: runs a step while nothing else in this checkout holds LOCK, leaving stdin and stdout to the
# task.
alone() {
  mkdir -p "$root/build"
  (
    cd "$root" || exit
    if ! flock --nonblock 9 && ! flock --timeout 2 9; then
      echo "run: waiting for another ./run to finish its set-up"
      flock 9
    fi
    "${@:2}"
  ) 9>"$root/build/$1" </dev/null >&2
}

# prepare STEP...: for a step that installs something.
prepare() { alone .lock "$@"; }

is_recorded() { [[ -f $1 && $(<"$1") == "$2" ]]; }

# One job per core, as far as memory allows: a file that includes libtorch takes about 2 GiB.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local cores bytes limit jobs
  # nproc would obey OpenMP's variables, which launchers set to 1.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  jobs=$((bytes >> 31))
  echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
}

install_packages() {
  (($# > 0)) || return 0
  local as_root=()
  command -v apt-get >/dev/null ||
    fail "please install your system's equivalents of these Debian packages, then run this again: $*"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "please run this as root, then try again: apt-get install $*"
    as_root=(sudo)
  fi
  echo "run: installing $*"
  # One unreachable source need not stop the installation.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" ||
    fail "could not install: $*. Debian 12, Ubuntu 24.04 and later releases have them all."
}

# missing_commands COMMAND:PACKAGE...: prints the packages to install.
missing_commands() {
  local pair
  for pair; do command -v "${pair%:*}" >/dev/null || echo "${pair##*:}"; done
}

# missing_headers HEADER:PACKAGE...: likewise. Asks the compiler, so a library counts wherever it lives.
missing_headers() {
  local pair found compiler
  read -ra compiler <<<"${CXX:-c++} ${CXXFLAGS:-}"
  found=$(
    for pair; do printf '#if __has_include(<%s>)\n"%s"\n#endif\n' "${pair%:*}" "$pair"; done |
      "${compiler[@]}" -E -P -x c++ - 2>/dev/null
  ) || true
  for pair; do [[ $found == *"\"$pair\""* ]] || echo "${pair##*:}"; done
}

need_commands() {
  local missing
  mapfile -t missing < <(missing_commands "$@")
  install_packages "${missing[@]}"
}

need_toolchain() {
  local cxx=${CXX:-c++} missing
  mapfile -t missing < <(
    missing_commands "${cxx%% *}:g++" cmake:cmake ninja:ninja-build ccache:ccache ip:iproute2
    missing_headers uv.h:libuv1-dev openssl/evp.h:libssl-dev toml++/toml.h:libtomlplusplus-dev \
      fmt/core.h:libfmt-dev spdlog/spdlog.h:libspdlog-dev CLI/CLI.hpp:libcli11-dev \
      nlohmann/json.hpp:nlohmann-json3-dev pugixml.hpp:libpugixml-dev gtest/gtest.h:libgtest-dev \
      gmock/gmock.h:libgmock-dev
  )
  install_packages "${missing[@]}"
}

# For the tests between network namespaces, which are skipped where these cannot be had.
need_network_tools() {
  (PATH=$PATH:/usr/sbin:/sbin need_commands ip:iproute2 nft:nftables) || true
}

has_module() { "$1" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$2"; }

can_build_extensions() {
  [[ -f $("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] &&
    has_module "$1" ensurepip
}

# new_venv FOLDER
new_venv() {
  local python=${PYTHON:-python3} version
  [[ -n ${PYTHON:-} ]] || need_commands python3:python3
  version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])') || fail "cannot run $python"
  ((${version%.*} == 3 && ${version#*.} >= 10)) ||
    fail "$python is version $version; set PYTHON to an interpreter of version 3.10 or later"
  can_build_extensions "$python" || install_packages "python$version-dev" "python$version-venv"
  echo "run: making $1 from $python"
  "$python" -m venv "$1"
}

make_venv() {
  local python=${PYTHON:-python3}
  new_venv "$venv"
  if has_module "$python" torch; then "$python" "$root/tools/scripts/share_torch.py" "$venv"; fi
}

# The presets without torch need just this one package.
need_ucx() {
  local python=$venv/bin/python wanted
  wanted=$(grep '^libucx' "$root/tools/scripts/requirements.txt")
  if [[ -x $python ]] && is_recorded "$venv/.ucx" "$wanted"; then return; fi
  if ! "$python" -m pip --version &>/dev/null; then make_venv; fi
  echo "run: installing UCX into $venv"
  "$python" -m pip --disable-pip-version-check install --quiet "$wanted"
  # A build tree remembers that it found none.
  rm -f "$root"/build/*/.configured
  echo "$wanted" >"$venv/.ucx"
}

need_venv() {
  local python=$venv/bin/python requirements=$root/tools/scripts/requirements.txt wanted
  wanted=$(<"$requirements")
  if [[ -x $python ]] && is_recorded "$venv/.installed" "$wanted"; then return; fi
  if ! "$python" -m pip --version &>/dev/null; then make_venv; fi

  echo "run: installing Python packages into $venv"
  local pip=("$python" -m pip --disable-pip-version-check)
  if has_module "$python" torch; then
    # Unlike uv, pip sees the packages that came with the user's torch, and leaves their versions alone.
    "${pip[@]}" install --quiet -r "$requirements"
  elif [[ $("${pip[@]}" config list) == *index* ]]; then
    # uv would ignore the index that the user chose.
    "${pip[@]}" install -r "$requirements" "$torch_requirement"
  else
    # Several times faster than pip for the gigabytes of torch.
    "${pip[@]}" install --quiet uv
    "$python" -m uv pip install --python "$python" --requirements - "$torch_requirement" <"$requirements"
    # uv writes no bytecode, and without it every worker that may not write any takes seconds longer to start.
    env -u PYTHONDONTWRITEBYTECODE "$python" -W ignore -c 'import pytest, torch._dynamo, torch.distributed.rpc'
  fi
  # These build trees remember where Python and torch were.
  rm -f "$root"/build/{release,asan,lint,files,fuzz}/.configured
  echo "$wanted" >"$venv/.installed"
}

# The site is made from the source's text, so it needs neither torch nor a build.
need_docs_tools() {
  local python=$docs_venv/bin/python requirements=$root/tools/docs/requirements.txt wanted
  wanted=$(<"$requirements")
  if [[ -x $python ]] && is_recorded "$docs_venv/.installed" "$wanted"; then return; fi
  new_venv "$docs_venv"
  "$python" -m pip --disable-pip-version-check install --quiet -r "$requirements"
  echo "$wanted" >"$docs_venv/.installed"
}

# need_for PRESET
need_for() {
  need_toolchain
  if [[ $1 =~ ^(release|asan|lint|files|fuzz)$ ]]; then need_venv; fi
  need_ucx
}

# update_tree PRESET [TARGET...]
update_tree() {
  local tree=$root/build/$1 extra wanted
  wanted="$root ${CMAKE_ARGS:-} $(<CMakePresets.json)"
  if [[ ! -f $tree/build.ninja ]] || ! is_recorded "$tree/.configured" "$wanted"; then
    read -ra extra <<<"${CMAKE_ARGS:-}"
    rm -f "$tree/.configured" "$tree/CMakeCache.txt"
    cmake --preset "$1" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "${extra[@]}"
    echo "$wanted" >"$tree/.configured"
  fi
  (($# > 1)) || set -- "$1" build.ninja
  # With relative paths in its keys, the cache also serves a copy of the checkout, such as pip's.
  CCACHE_BASEDIR=$root ninja -C "$tree" -j "$(job_count)" "${@:2}" |
    sed -uE '/^ninja: (Entering directory|no work to do)|Re-checking globbed directories/d'
}

# build PRESET [TARGET...]: without a target it only configures. Different presets can be built at once.
build() {
  prepare need_for "$1"
  alone ".lock-$1" update_tree "$@"
}

# export_product [PRESET]
export_product() {
  local tree=$root/build/${1:-release}
  export PATH=$tree/bin:$venv/bin:$PATH
  export PYTHONPATH=$tree/python${PYTHONPATH:+:$PYTHONPATH}
}
