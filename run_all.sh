#!/usr/bin/env bash
# Sets up if needed, then runs `sameloss run` with the given options.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/scripts/environments.sh"

set_up "$@"
exec "$RUNNER" "$RUN_MODULE" sameloss run "$@"
