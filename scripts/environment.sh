# Sourced by the other scripts, from the repository's root.

# Prints the first working Python among the given versions, from PATH or pyenv.
find_python() {
  local version candidate
  for version in "$@"; do
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
      if "$candidate" -c 'import ensurepip' 2>/dev/null; then
        echo "$candidate"
        return
      fi
    done
  done
  echo "Needs Python ${*// / or } with its venv module, on PATH or under pyenv." >&2
  return 1
}

# TensorFlow's own extra brings the CUDA libraries.
newest_tensorflow() {
  if nvidia-smi -L >/dev/null 2>&1; then echo 'tensorflow[and-cuda]'; else echo tensorflow; fi
}

# prepare NAME "PYTHON VERSIONS" PIP_ARGUMENT...
# Makes .venv/NAME. It uses the network only if setup.py or the arguments have changed.
prepare() {
  local home=.venv/$1 versions=$2 python stamp
  shift 2
  stamp="$PWD $* $(cksum <setup.py)"
  if [ "$(cat "$home/stamp" 2>/dev/null)" = "$stamp" ]; then return; fi
  # shellcheck disable=SC2086
  python=$(find_python $versions) || return 1
  echo "Setting up $home; this takes a few minutes, once." >&2
  "$python" -m venv --clear "$home" || return 1
  if ! { "$home/bin/python" -m pip install --upgrade pip &&
    "$home/bin/python" -m pip install "$@"; } >"$home/install.log" 2>&1; then
    tail -n 30 "$home/install.log" >&2
    return 1
  fi
  echo "$stamp" >"$home/stamp"
}
