# Sourced by the other scripts: the pinned versions, and the virtual environments with them.
TORCH="torch==2.13.0"
PADDLE_VERSION="3.3.1"
PADDLE_NEWEST_PYTHON="3.13" # that this version has wheels for
NUMPY="numpy>=1.24,<2.5"
TRANSFORMERS="transformers==5.27.1"
# It takes any Torch, so it keeps the pinned one if both are in one request.
TORCHDATA="torchdata==0.11.0"
TORCHAO="torchao==0.18.0"
# Transformers' parallel plans need accelerate.
BESIDE_TORCH=("$NUMPY" "$TRANSFORMERS" "accelerate>=1.16" "$TORCHDATA" "$TORCHAO")
PADDLEFORMERS="paddleformers==1.2.0"
# Those of its requirements that it imports. The whole list would replace the framework.
PADDLEFORMERS_NEEDS=(
  "$NUMPY" "transformers<5.4" aistudio-sdk binpacking colorlog datasets GPUtil importlib_metadata
  jinja2 ml_dtypes multiprocess omegaconf orjson scikit-learn sentencepiece setuptools tiktoken
)
# A build, the CUDA that it needs of the driver, and the lowest and highest compute capability that
# it has kernels for. A driver runs later builds of its own major version.
CUDA_BUILDS=(
  "cu130 130 75 129"
  "cu126 120 50 90"
  "cu129 128 75 129"
)

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENVS="${SAMELOSS_VENVS:-$ROOT}"
# In place of -m, which would import a user's random.py from the working folder.
RUN_MODULE="$ROOT/scripts/run_module.py"

fail() {
  echo "sameloss: $*" >&2
  exit 2
}

# For a test script that this machine cannot run. check.sh counts this status as skipped.
CANNOT_RUN=77
cannot_run() {
  echo "sameloss: $*" >&2
  exit "$CANNOT_RUN"
}

ACTIVE="$(command -v "${PYTHON:-python3}")" || fail "${PYTHON:-python3} is not on the PATH"
"$ACTIVE" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
  fail "$ACTIVE is older than Python 3.10: set PYTHON to a newer one"

has_module() {
  "$1" "$ROOT/scripts/has_module.py" "$2"
}

can_run_the_suite() {
  "$1" "$ROOT/scripts/has_requirements.py" 2>/dev/null
}

# install_online FOLDER PIP_ARGUMENT...
install_online() {
  [[ -x "$1/bin/pip" && -x "$1/bin/python" ]] || "$ACTIVE" "$RUN_MODULE" venv "$1" ||
    fail "$ACTIVE cannot make a virtual environment (Debian and Ubuntu need python3-venv)"
  "$1/bin/python" "$RUN_MODULE" pip install "${@:2}" >"$1/install.log" 2>&1
}

# pip runs from its own wheel, since a box without a network may have no way to get python3-venv.
install_offline() {
  local pip=("$SAMELOSS_WHEELS"/pip-*.whl)
  [[ -f "${pip[0]}" ]] ||
    fail "SAMELOSS_WHEELS=$SAMELOSS_WHEELS has no wheel of pip: fill it with scripts/download_wheels.sh"
  "$ACTIVE" "$RUN_MODULE" venv --without-pip "$1" ||
    fail "$ACTIVE cannot make a virtual environment"
  "$1/bin/python" "${pip[0]}/pip" install --no-index --find-links "$SAMELOSS_WHEELS" pip "${@:2}" \
    >"$1/install.log" 2>&1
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
    local install=install_online
    [[ -z "${SAMELOSS_WHEELS:-}" ]] || install=install_offline
    "$install" "$folder" "$@" || {
      tail -n 15 "$folder/install.log" >&2
      fail "the install failed: see $folder/install.log"
    }
    touch "$stamp"
  ) 9<"$folder"
}

runner_environment() {
  environment .venv-runner --editable "$ROOT"
}

# python_of NAME: an environment that exists keeps the Python that made it.
python_of() {
  if [[ -x "$VENVS/$1/bin/python" ]]; then echo "$VENVS/$1/bin/python"; else echo "$ACTIVE"; fi
}

# takes_paddle NAME: whether Paddle has a wheel for that environment. If not, it says so.
# pip is not asked, since it gives the same answer when the index cannot be reached.
takes_paddle() {
  local version
  version="$("$(python_of "$1")" -I -c 'import sysconfig as s; print(s.get_config_var("LDVERSION"))')"
  # A free-threaded build is called 3.13t.
  [[ "$version" =~ ^3\.([0-9]+)$ ]] && ((BASH_REMATCH[1] <= ${PADDLE_NEWEST_PYTHON#3.})) && return
  echo "sameloss: Paddle $PADDLE_VERSION has no wheel for Python $version, so only Torch's cases" \
    "run. For both, set PYTHON to Python $PADDLE_NEWEST_PYTHON or older, and remove $VENVS/$1" \
    "if it exists." >&2
  return 1
}

cpu_environment() {
  local frameworks=("$TORCH")
  if takes_paddle .venv; then frameworks+=("paddlepaddle==$PADDLE_VERSION"); fi
  environment .venv "${frameworks[@]}" "${BESIDE_TORCH[@]}" --editable "$ROOT"
}

# Other libraries' trainers. Most come without their requirements, which would replace a framework.
library_environments() {
  environment trainers-torch --no-compile "$TORCH" "$NUMPY" "$TORCHDATA" "$TRANSFORMERS" accelerate \
    datasets einops hjson msgpack ninja packaging peft==0.22.0 pillow psutil py-cpuinfo pydantic \
    safetensors setuptools tensorboard tokenizers tqdm trl==1.20.0 tyro
  DS_ACCELERATOR=cpu DS_BUILD_OPS=0 environment trainers-torch --no-deps deepspeed==0.19.8 \
    torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing megatron-core==0.16.1
  environment trainers-paddle --no-compile "paddlepaddle==$PADDLE_VERSION" "${PADDLEFORMERS_NEEDS[@]}"
  environment trainers-paddle --no-deps "$PADDLEFORMERS"
}

# gpu_environments BUILD. The frameworks pin different versions of NVIDIA's libraries, so each gets
# its own Python, which is then named to sameloss.
gpu_environments() {
  runner_environment
  environment .venv-torch "$TORCH+$1" "${BESIDE_TORCH[@]}" \
    --extra-index-url "https://download.pytorch.org/whl/$1"
  export SAMELOSS_TORCH_PYTHON="$VENVS/.venv-torch/bin/python"
  if takes_paddle .venv-paddle; then
    environment .venv-paddle "paddlepaddle-gpu==$PADDLE_VERSION" "$NUMPY" setuptools \
      --extra-index-url "https://www.paddlepaddle.org.cn/packages/stable/$1/"
    export SAMELOSS_PADDLE_PYTHON="$VENVS/.venv-paddle/bin/python"
  fi
}

# The newest CUDA that the driver can run, as in 126. Fails where no NVIDIA GPU is visible.
driver_cuda() {
  [[ "${CUDA_VISIBLE_DEVICES-all}" != "" ]] &&
    nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\)\.\([0-9]\).*/\1\2/p' | grep .
}

# The first build that the driver can run and that has kernels for every GPU.
cuda_build() {
  local driver capabilities row build least_driver lowest highest
  driver="$(driver_cuda)"
  mapfile -t capabilities < <(
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -x '[0-9]*\.[0-9]' | sort -un
  )
  for row in "${CUDA_BUILDS[@]}"; do
    read -r build least_driver lowest highest <<<"$row"
    if ((${#capabilities[@]} && driver >= least_driver)) &&
      ((${capabilities[0]/./} >= lowest && ${capabilities[-1]/./} <= highest)); then
      echo "$build"
      return
    fi
  done
  fail "no pinned build suits a driver for CUDA ${driver%?}.${driver: -1} with compute capability" \
    "${capabilities[*]:-unknown}: install the frameworks yourself, and pass --torch-python and" \
    "--paddle-python"
}

# set_up OPTION...: finds or installs the frameworks, and sets RUNNER to the Python for sameloss.
set_up() {
  local framework variable build found=""
  for framework in torch paddle; do
    variable="SAMELOSS_${framework^^}_PYTHON"
    if [[ -n "${!variable:-}" || " $*" == *" --$framework-python"* ]]; then
      found=yes
    elif has_module "$ACTIVE" "$framework"; then
      export "$variable=$ACTIVE"
      found=yes
    fi
  done

  RUNNER="$VENVS/.venv-runner/bin/python"
  if [[ -n "$found" ]]; then
    # Nothing is ever installed beside the user's frameworks.
    if can_run_the_suite "$ACTIVE"; then RUNNER="$ACTIVE"; else runner_environment; fi
  elif driver_cuda >/dev/null; then
    build="$(cuda_build)"
    gpu_environments "$build"
  else
    cpu_environment
    RUNNER="$VENVS/.venv/bin/python"
  fi
}

# python_for FRAMEWORK OPTION...: the interpreter in which `sameloss run` will look for it.
python_for() {
  local variable="SAMELOSS_${1^^}_PYTHON" option="--$1-python"
  local chosen="${!variable:-$RUNNER}"
  while shift && (($#)); do
    [[ "$1" != "$option" ]] || chosen="${2:-}"
    [[ "$1" != "$option="* ]] || chosen="${1#*=}"
  done
  command -v "$chosen" || fail "$option: $chosen is no program that can be run"
}

# set_up_libraries OPTION...: after set_up, adds what the cases of paddleformers' models need.
set_up_libraries() {
  local paddle torch name=.venv-paddleformers
  paddle="$(python_for paddle "$@")"
  torch="$(python_for torch "$@")"
  has_module "$paddle" paddle || fail "--with-libraries needs Paddle, and $paddle has none"
  if ! has_module "$torch" torch; then # Transformers is their referee
    environment .venv-referee "$TORCH" "${BESIDE_TORCH[@]}"
    export SAMELOSS_TORCH_PYTHON="$VENVS/.venv-referee/bin/python"
  fi
  [[ -z "${SAMELOSS_PADDLEFORMERS_PYTHON:-}" ]] || return 0
  # paddleformers needs an older Transformers, so it has an environment of its own. That borrows
  # the packages of Paddle's interpreter, so that the cases test the same build of Paddle.
  ACTIVE="$paddle" environment "$name" "${PADDLEFORMERS_NEEDS[@]}"
  ACTIVE="$paddle" environment "$name" --no-deps "$PADDLEFORMERS"
  "$paddle" "$ROOT/scripts/lend_packages.py" "$VENVS/$name" || exit 2
  export SAMELOSS_PADDLEFORMERS_PYTHON="$VENVS/$name/bin/python"
}
