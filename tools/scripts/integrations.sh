# shellcheck shell=bash
# ./run test integrations and ./run bench integrations. Needs setup.sh.

: "${root:?the top of the source tree}" "${venv:?the virtual environment}"
integrations_venv=$root/build/integrations-venv

# The frameworks want a newer torch than the project's own, which the parts without libtorch do not mind.
need_frameworks() {
  local python=$integrations_venv/bin/python requirements=$root/tests/integrations/requirements.txt wanted
  wanted=$(<"$requirements")
  if [[ -x $python ]] && is_recorded "$integrations_venv/.installed" "$wanted"; then return; fi
  "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "the frameworks need Python 3.11 or later; remove $venv and set PYTHON to one"
  echo "run: installing Ray, TorchRL and their torch into $integrations_venv"
  "$venv/bin/python" -m venv "$integrations_venv"
  local pip=("$python" -m pip --disable-pip-version-check)
  if [[ $("${pip[@]}" config list) == *index* ]]; then
    # uv would ignore the index that the user chose.
    "${pip[@]}" install --quiet -r "$requirements"
  else
    "${pip[@]}" install --quiet uv
    "$python" -m uv pip install --quiet --python "$python" --requirements "$requirements"
  fi
  echo "$wanted" >"$integrations_venv/.installed"
}

# with_frameworks ARG...: their Python, where nothing but loopback can be reached, and without their telemetry.
# The PID namespace ends whatever they leave running.
with_frameworks() {
  build release tensorway_plugins tensorway_python_core tensorway_python_weights
  prepare need_frameworks
  export_product
  cd "$root" || return
  # Every worker would otherwise compile torch's Python anew.
  unset PYTHONDONTWRITEBYTECODE
  # The second variable makes Ray take loopback as its address.
  export RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
  PATH=$integrations_venv/bin:$PATH:/usr/sbin:/sbin \
    exec unshare --map-root-user --net --pid --mount-proc --fork --kill-child \
    sh -c 'ip link set lo up && python "$@"; exit' python "$@"
}
