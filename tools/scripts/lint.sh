# shellcheck shell=bash
# ./run lint. Needs setup.sh.

: "${root:?the top of the source tree}" "${venv:?the virtual environment}"

# The layout and the findings differ between LLVM releases, so the project's own comes first.
llvm_tool() { command -v "$1-14" || echo "$1"; }

need_linters() {
  need_commands git:git shellcheck:shellcheck "$(llvm_tool clang-format):clang-format" \
    "$(llvm_tool clang-tidy):clang-tidy"
  configure release
}

# check NAME COMMAND...: notes a failure in the caller's `failed` and goes on, so that one run shows them all.
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

clang_tidy() {
  # Largest first, so that no core is left alone with a slow file at the end.
  stat --printf '%s %n\0' -- "$@" | sort -zrn | cut -zd ' ' -f 2- |
    xargs -0 -n 1 -P "$(job_count)" "$(llvm_tool clang-tidy)" --quiet -p build/release \
      --extra-arg=-Wno-unknown-warning-option --extra-arg=-fsized-deallocation 2>&1 |
    sed -uE '/^[0-9]+ warnings? generated\.$/d'
}

lint() {
  local file files=() cpp=() tidied=() python=() typed=() shell=() failed=()
  for file; do
    [[ -f $file ]] || fail "$file is not a file"
    files+=("$(realpath --relative-to="$root" -- "$file")")
  done
  prepare need_linters
  cd "$root" || return
  if (($# == 0)); then
    mapfile -d '' files < <(git ls-files -z --cached --others --exclude-standard)
    ((${#files[@]} > 0)) || fail "outside a git checkout, name the files to lint"
  fi

  for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
      *.cc) cpp+=("$file") tidied+=("$file") ;;
      *.h)
        cpp+=("$file")
        # In a full run, headers are analysed with the files that include them.
        if (($# > 0)); then tidied+=("$file"); fi
        ;;
      tests/*.py) python+=("$file") ;;
      *.py | *.pyi) python+=("$file") typed+=("$file") ;;
      *.sh | run | .ci/run) shell+=("$file") ;;
      *) (($# == 0)) || echo "run: no linter covers $file" ;;
    esac
  done

  ((${#shell[@]} == 0)) || check shellcheck shellcheck --external-sources "${shell[@]}"
  ((${#python[@]} == 0)) || check "ruff check" "$venv/bin/python" -m ruff check --quiet "${python[@]}"
  ((${#python[@]} == 0)) || check "ruff format" "$venv/bin/python" -m ruff format --quiet --diff "${python[@]}"
  ((${#typed[@]} == 0)) || check mypy "$venv/bin/python" -m mypy "${typed[@]}"
  ((${#cpp[@]} == 0)) || check clang-format "$(llvm_tool clang-format)" --dry-run --Werror "${cpp[@]}"
  ((${#tidied[@]} == 0)) || check clang-tidy clang_tidy "${tidied[@]}"
  ((${#failed[@]} == 0)) || fail "findings from: ${failed[*]}"
}
