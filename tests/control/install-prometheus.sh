#!/bin/sh
# Provide Prometheus and promtool for the tests: `install-prometheus.sh PREFIX` leaves them in PREFIX/bin,
# unless the machine has them already. The distribution's packages are only unpacked, so this needs no root
# and starts no service. conda-forge's build lacks promtool.
set -eu

prefix=$(realpath "${1:?usage: install-prometheus.sh PREFIX}")
PATH=$prefix/bin:$PATH

if command -v prometheus >/dev/null && command -v promtool >/dev/null; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "The tests need prometheus and promtool on the PATH. Install them; this script knows only apt." >&2
    exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache "$prefix/bin"
set -- -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User="$(id -un)"
apt-get "$@" update
# Newer releases have promtool in a package of its own.
apt-get "$@" download prometheus $(apt-cache "$@" pkgnames promtool)
for package in ./*.deb; do
    dpkg-deb --extract "$package" unpacked
done
cp unpacked/usr/bin/prometheus unpacked/usr/bin/promtool "$prefix/bin"
promtool --version
