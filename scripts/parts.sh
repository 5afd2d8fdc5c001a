# Sourced by scripts that run all their parts, and fail at the end if any part did.

failed=()

# part TITLE COMMAND...
part() {
  local title=$1 start=$SECONDS
  shift
  echo "== $title"
  "$@" || failed+=("$title")
  echo "== $title: $((SECONDS - start)) s"
}

# seconds_until MINUTE LEAST
# Prints the seconds that are left until that minute of the script's run, or LEAST if that is more.
seconds_until() {
  local left=$(($1 * 60 - SECONDS))
  echo $((left > $2 ? left : $2))
}

finish() {
  if [ ${#failed[@]} = 0 ]; then return; fi
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
}

# Otherwise Ctrl-C would end only the current part.
trap 'exit 130' INT
