#!/usr/bin/env bash
# Runs the read-table tests on a copy of the core whose extension is built with sanitizers.
set -euo pipefail
cd "$(dirname "$0")/../.."

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r core/gpuhal "$copy"
extension=$copy/gpuhal/sdk/_native.abi3.so
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
gcc -shared -fPIC -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
    -I "$include" -o "$extension" core/gpuhal/sdk/_native.c

# Python's own allocator would hide an overrun, and its exit leaves memory allocated on purpose.
export PYTHONPATH=$copy PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0
sanitizer=$(gcc -print-file-name=libasan.so)
loaded=$(LD_PRELOAD=$sanitizer python -c 'from gpuhal.sdk import _native; print(_native.__file__)')
test "$loaded" = "$extension"
LD_PRELOAD=$sanitizer python -m pytest tests/core/test_read_tables.py "$@"
