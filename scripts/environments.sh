# Sourced by run_all.sh and check.sh: the pinned versions, and the virtual environments with them.
TORCH="torch==2.13.0"
PADDLE_VERSION="3.3.1"
NUMPY="numpy>=1.24,<2.5"
TRANSFORMERS="transformers==5.27.1"

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENVS="${SAMELOSS_VENVS:-$ROOT}"

fail() {
  echo "sameloss: $*" >&2
  exit 2
}

ACTIVE="$(command -v "${PYTHON:-python3}")" || fail "${PYTHON:-python3} is not on the PATH"
"$ACTIVE" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
  fail "$ACTIVE is older than Python 3.10: set PYTHON to a newer one"

# Looks without importing, so that a broken install is reported by the run and not replaced.
has_module() {
  "$1" -c 'import importlib.util, sys; del sys.path[0]
found = importlib.util.find_spec(sys.argv[1]); sys.exit(not (found and found.origin))' "$2"
}

can_run_the_suite() {
  "$1" "$ROOT/scripts/has_requirements.py" 2>/dev/null
}

# environment NAME PIP_ARGUMENT...: installs, unless that very request was met before.
environment() {
  local folder="$VENVS/$1" stamp
  shift
  stamp="$folder/.installed-$({ echo "$*"; cat "$ROOT/setup.py"; } | cksum | tr ' ' -)"
  [[ -e "$stamp" && -x "$folder/bin/python" ]] && return
  mkdir -p "$folder" 2>/dev/null || fail "cannot write to $VENVS: set SAMELOSS_VENVS to a folder"
  (
    flock 9 # another run may be setting up
    [[ -e "$stamp" && -x "$folder/bin/python" ]] && exit
    echo "Setting up $folder" >&2
    [[ -x "$folder/bin/pip" && -x "$folder/bin/python" ]] || "$ACTIVE" -m venv "$folder" ||
      fail "$ACTIVE cannot make a virtual environment (Debian and Ubuntu need python3-venv)"
    "$folder/bin/python" -m pip install "$@" >"$folder/install.log" 2>&1 || {
      tail -n 15 "$folder/install.log" >&2
      fail "the install failed: see $folder/install.log"
    }
    touch "$stamp"
  ) 9<"$folder"
}

cpu_environment() {
  environment .venv "$TORCH" "paddlepaddle==$PADDLE_VERSION" "$NUMPY" "$TRANSFORMERS" \
    --editable "$ROOT"
}

# The newest CUDA that the driver can run, as in 126. Fails where no GPU is visible.
driver_cuda() {
  [[ "${CUDA_VISIBLE_DEVICES-all}" != "" ]] &&
    nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\)\.\([0-9]\).*/\1\2/p' | grep .
}

# The two frameworks pin different versions of NVIDIA's libraries, so each gets its own Python.
gpu_environments() {
  local build index=()
  for build in 130 129 126 none; do
    [[ "$build" == none ]] && fail "the driver is older than CUDA 12.6: install the frameworks" \
      "yourself, and pass --torch-python and --paddle-python"
    (($1 >= build)) && break
  done
  ((build < 130)) && index=(--extra-index-url https://download.pytorch.org/whl/cu126)
  environment .venv-runner --editable "$ROOT"
  environment .venv-torch "$TORCH" "$NUMPY" "$TRANSFORMERS" "${index[@]}"
  # Paddle's loss scaler calls float() on a tensor of shape [1], which NumPy 2.4 refuses.
  environment .venv-paddle "paddlepaddle-gpu==$PADDLE_VERSION" "numpy<2.4" setuptools \
    --extra-index-url "https://www.paddlepaddle.org.cn/packages/stable/cu$build/"
}
