#!/usr/bin/env bash
# Sets up if needed, then runs `sameloss run` with the given options.
# With --with-libraries, it also sets up paddleformers.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/scripts/environments.sh"

options=()
for option in "$@"; do
  [[ "$option" == --with-libraries ]] || options+=("$option")
done

set_up "${options[@]}"
((${#options[@]} == $#)) || set_up_libraries "${options[@]}"
exec "$RUNNER" "$RUN_MODULE" sameloss run "${options[@]}"
