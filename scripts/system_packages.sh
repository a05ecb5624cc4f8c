#!/bin/sh
# Installs the named Debian packages, or those that the test hosts need. Without root it only says how.
set -eu
[ $# -gt 0 ] || set -- $(cat "$(dirname "$0")/../tests/packages.txt")
command -v dpkg-query >/dev/null || { echo "Install your system's equivalents of: $*" >&2; exit 0; }

missing=
for package in "$@"; do
    dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" -ne 0 ]; then
    echo "Missing, so some steps will be skipped or fail: sudo apt install$missing" >&2
    exit 0
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
