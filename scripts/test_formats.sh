#!/usr/bin/env bash
# `inspect` and `diff` on files from the libraries and versions that are too heavy for CI.
#
#   scripts/test_formats.sh [options of pytest]
#
# It downloads distilgpt2, and its environments take about 18 GB. They are removed at the end,
# unless SAMELOSS_VENVS names a folder to keep them in.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environments.sh"
cd "$ROOT"

cpu_environment
environment .venv --editable "$ROOT[dev]"
runner="$VENVS/.venv/bin/python"
if [[ -z "${SAMELOSS_VENVS:-}" ]]; then
  VENVS="$(mktemp -d)"
  trap 'rm -rf "$VENVS"' EXIT
fi

# The trainers come without their own requirements, which would replace the frameworks.
environment writers-torch --no-compile "$TORCH" "$NUMPY" "$TORCHDATA" datasets einops hjson msgpack \
  ninja packaging pillow psutil py-cpuinfo pydantic safetensors setuptools tensorboard tokenizers \
  tqdm tyro
DS_ACCELERATOR=cpu DS_BUILD_OPS=0 environment writers-torch --no-deps deepspeed==0.19.8 \
  torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing
environment writers-paddle --no-compile "paddlepaddle==$PADDLE_VERSION" "$NUMPY" "transformers<5.4" \
  aistudio-sdk binpacking colorlog datasets GPUtil importlib_metadata jinja2 ml_dtypes multiprocess \
  omegaconf orjson scikit-learn sentencepiece setuptools tiktoken
environment writers-paddle --no-deps paddleformers==1.2.0
for version in 2.8.0 2.11.0; do
  environment "writers-torch-$version" --no-compile "torch==$version" "$NUMPY" packaging safetensors
done
for version in 3.2.2 3.3.0; do
  environment "writers-paddle-$version" --no-compile "paddlepaddle==$version" "$NUMPY" "protobuf<7" \
    setuptools
done
WRITERS="$VENVS" "$runner" -m pytest tests/writers/on_other_libraries.py "$@"
