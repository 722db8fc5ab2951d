#!/bin/sh
# Usage: build.sh OUTPUT [CFLAGS...]. Static, because the agent may need nothing from an image.
set -eu
output=$1
shift
# CC may hold arguments, as in "ccache gcc".
# shellcheck disable=SC2086
exec ${CC:-cc} -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -fstack-protector-strong \
    -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -pthread -static -s "$@" -o "$output" "$(dirname "$0")"/*.c
