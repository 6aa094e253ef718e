# shellcheck shell=bash
# ./run gpu-bundle: the source and all that it needs beyond a compiler, CUDA and torch. Needs setup.sh.

: "${root:?the top of the source tree}" "${venv:?the virtual environment}"

bundled_packages=(libuv1-dev libssl-dev libtomlplusplus-dev libfmt-dev libspdlog-dev libcli11-dev
  nlohmann-json3-dev libpugixml-dev libgtest-dev libgmock-dev)

# Headers, CMake packages and libraries, each link to a library replaced by the file under its soname too.
copy_system_libraries() {
  local target=$1 file
  dpkg-query --listfiles "${bundled_packages[@]}" | grep -E '^/usr/(include|lib|share/cmake)/' |
    grep -vE '/lib(ssl|crypto|uv|uv_a)\.a$' | tar --create --no-recursion --files-from - 2>/dev/null |
    tar --extract --directory "$target" ||
    fail "the bundle takes its libraries from these Debian packages: ${bundled_packages[*]}"
  for file in "$target"/usr/lib/*/*.so; do
    file=${file#"$target"}
    cp --no-dereference "$file".* "$target${file%/*}"
  done
}

copy_ucx() {
  local target=$1 wheel
  wheel=$("$venv/bin/python" -c 'import libucx; print(libucx.__path__[0])')
  # The wheel has each library three times, and static ones, which its CMake package does not name.
  tar --create --directory "${wheel%/*}" --exclude='*.a' --exclude='*.la' \
    --exclude=io_demo --exclude='*.so' --exclude='*.so.0.0.0' libucx libucx_cu13.libs |
    tar --extract --directory "$target"
  find "$target/libucx" -name '*.so.0' -execdir bash -c 'ln -s "$1" "${1%.0}" && ln -s "$1" "$1.0.0"' - {} \;
}

make_gpu_bundle() {
  local bundle=$root/build/gpu-bundle scratch=$root/build/gpu-bundle.parts
  need_toolchain
  need_commands git:git
  need_ucx
  rm -rf "$bundle" "$scratch"
  mkdir -p "$bundle" "$scratch"/{source,system,python}
  git ls-files -z --cached --others --exclude-standard |
    tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$scratch/source"
  copy_system_libraries "$scratch/system"
  copy_ucx "$scratch/python"
  "$venv/bin/python" -m pip --disable-pip-version-check install --quiet --no-compile --target "$scratch/python" \
    --requirement <(grep -E '^(cloudpickle|expecttest|pytest)' tools/scripts/requirements.txt)
  git describe --always --dirty >"$scratch/revision"
  tar --create --gzip --file "$bundle/contents.tar.gz" --directory "$scratch" .
  cp tools/gpu/check.py "$bundle"
  rm -rf "$scratch"
  echo "run: made $bundle ($(du -sh "$bundle" | cut -f1)). On the GPU host: python3 gpu-bundle/check.py"
}
