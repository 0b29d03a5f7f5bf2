# The Debian package under real systemd, in a lab guest: a restart and an upgrade keep the cache.

if [[ $quick ]]; then
    say "it has no short form, so nothing was run"
    exit 0
fi

need systemd dpkg-dev file
./dev build
packages=$PWD/build/torture/systemd
mkdir -p "$packages"
(cd build && cpack -B "$packages" >/dev/null)
./dev lab tests/stress/drivers/under-systemd "$packages"/rdmakv_*.deb
