# shellcheck shell=bash
# ./run fuzz. Needs setup.sh.

: "${root:?the top of the source tree}"
fuzz_targets=(agent config one_sided pipe plugins ring striped torch)

fuzzer_of() { if [[ $1 == torch ]]; then echo fuzzer_torch; else echo fuzzer; fi; }

need_libfuzzer() {
  need_commands clang++:clang llvm-symbolizer:llvm
  compgen -G "$(clang++ --print-runtime-dir)/libclang_rt.fuzzer*" >/dev/null || install_packages libclang-rt-dev
}

# fuzz [SECONDS] [TARGET...]
fuzz() {
  local seconds=60 tree=$root/build/fuzz target launcher=() programs=() failed=()
  if [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
    seconds=$1
    shift
  fi
  (($# > 0)) || set -- "${fuzz_targets[@]}"
  for target; do
    [[ " ${fuzz_targets[*]} " == *" $target "* ]] ||
      fail "'$target' is neither a number of seconds nor one of the targets: ${fuzz_targets[*]}"
    programs+=("$(fuzzer_of "$target")")
  done
  prepare need_libfuzzer
  build fuzz "${programs[@]}"
  unset "${!TENSORWAY_@}"
  if can_fix_addresses; then launcher=(setarch -R); fi
  export ASAN_OPTIONS="allocator_may_return_null=1 intercept_tls_get_addr=0" UBSAN_OPTIONS=print_stacktrace=1
  for target; do
    mkdir -p "$tree/corpus/$target" "$tree/findings"
    echo "== $target, for $seconds s; the log is $tree/$target.log"
    if "${launcher[@]}" "$tree/bin/$(fuzzer_of "$target")" --target="$target" "$tree/corpus/$target" \
      -max_total_time="$seconds" -max_len=4096 -timeout=30 -artifact_prefix="$tree/findings/$target-" \
      &>"$tree/$target.log"; then
      grep -E '^#[0-9]+\s+DONE' "$tree/$target.log"
    else
      grep -vE '^(#[0-9]+\s|\s+NEW_FUNC|INFO: )' "$tree/$target.log" || true
      failed+=("$target")
    fi
  done
  ((${#failed[@]} == 0)) || fail "findings from: ${failed[*]}; their inputs are in $tree/findings"
}
