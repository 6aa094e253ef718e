# shellcheck shell=bash
# ./run lint. Needs setup.sh.

: "${root:?the top of the source tree}" "${venv:?the virtual environment}"

# The layout and the findings differ between LLVM releases, so the project's own comes first.
llvm_tool() { command -v "$1-14" || echo "$1"; }

need_linters() {
  need_commands git:git shellcheck:shellcheck "$(llvm_tool clang-format):clang-format" \
    "$(llvm_tool clang-tidy):clang-tidy"
}

# check NAME COMMAND...: notes a failure in the caller's `failed` and goes on, so that one run shows them all.
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

# clang_tidy PRESET FILE...
clang_tidy() {
  # Largest first, so that no core is left alone with a slow file at the end.
  stat --printf '%s %n\0' -- "${@:2}" | sort -zrn | cut -zd ' ' -f 2- |
    xargs -0 -n 1 -P "$(job_count)" "$(llvm_tool clang-tidy)" --quiet -p "build/$1" \
      --extra-arg=-Wno-unknown-warning-option --extra-arg=-fsized-deallocation 2>&1 |
    sed -uE '/^[0-9]+ warnings? generated\.$/d'
}

# units_of PRESET: prints the files that its build compiles.
units_of() {
  "$venv/bin/python" -c 'import json, sys; print(*{unit["file"] for unit in json.load(sys.stdin)}, sep="\n")' \
    <"build/$1/compile_commands.json"
}

# These two always look at the whole tree, since a cycle has no one file.
check_imports() { PYTHONPATH=python "$venv/bin/python" "$venv/bin/lint-imports" --no-cache --no-logo; }

check_layers() {
  local sources
  mapfile -d '' sources < <(find -- * -path build -prune -o \( -name '*.h' -o -name '*.cc' \) -print0)
  "$venv/bin/python" tools/scripts/check_layers.py "${sources[@]}"
}

lint() {
  local preset=files file files=() cpp=() tidied=() python=() typed=() shell=() failed=()
  for file; do
    [[ -f $file ]] || fail "$file is not a file"
    files+=("$(realpath --relative-to="$root" -- "$file")")
  done
  # Most of clang-tidy's time goes to headers, so a full run gives it each target as one unit.
  (($# > 0)) || preset=lint
  prepare need_linters
  build "$preset"
  cd "$root" || return
  if (($# == 0)); then
    mapfile -d '' files < <(git ls-files -z --cached --others --exclude-standard)
    ((${#files[@]} > 0)) || fail "outside a git checkout, name the files to lint"
  fi

  for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
      *.cc | *.h) cpp+=("$file") ;;
      tests/*.py) python+=("$file") ;;
      *.py | *.pyi) python+=("$file") typed+=("$file") ;;
      *.sh | run | .ci/run) shell+=("$file") ;;
      *) (($# == 0)) || echo "run: no linter covers $file" ;;
    esac
  done
  if (($# == 0)); then mapfile -t tidied < <(units_of "$preset"); else tidied=("${cpp[@]}"); fi

  ((${#shell[@]} == 0)) || check shellcheck shellcheck --external-sources "${shell[@]}"
  ((${#python[@]} == 0)) || check "ruff check" "$venv/bin/python" -m ruff check --quiet "${python[@]}"
  ((${#python[@]} == 0)) || check "ruff format" "$venv/bin/python" -m ruff format --quiet --diff "${python[@]}"
  ((${#typed[@]} == 0)) || check mypy "$venv/bin/python" -m mypy "${typed[@]}"
  ((${#typed[@]} == 0)) || check import-linter check_imports
  ((${#cpp[@]} == 0)) || check layers check_layers
  ((${#cpp[@]} == 0)) || check clang-format "$(llvm_tool clang-format)" --dry-run --Werror "${cpp[@]}"
  ((${#tidied[@]} == 0)) || check clang-tidy clang_tidy "$preset" "${tidied[@]}"
  ((${#failed[@]} == 0)) || fail "findings from: ${failed[*]}"
}
