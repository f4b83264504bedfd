# Sourced by check.sh, after environments.sh.

# run_parts NAME...: calls each function part_NAME, also after one has failed, and then gives a line
# for each. It fails if any part did.
run_parts() {
  local name began status result lines=() worst=0
  for name; do
    echo "== $name (at $SECONDS s)"
    began=$SECONDS
    # Not with `||`, under which a part would go on after a command of it had failed.
    set +e
    (
      set -e
      "part_$name"
    )
    status=$?
    set -e
    case $status in
    0) result=passed ;;
    "$CANNOT_RUN") result=SKIPPED ;;
    *) result=FAILED worst=1 ;;
    esac
    lines+=("$(printf '%-14s %-8s %5d s' "$name" "$result" $((SECONDS - began)))")
  done
  printf '%s\n' "" "${lines[@]}"
  return "$worst"
}
