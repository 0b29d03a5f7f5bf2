# The README's two commands, in a Debian 12 root that has only apt and mount. It needs root,
# the network, and 4 GB in /var/tmp. RKV_NEWCOMER_WORD=WORD installs and builds as much, but runs only
# the tests with that word in their names.

if [[ $quick ]]; then
    say "it has no short form, so nothing was run"
    exit 0
fi

need mmdebstrap
bare=$(mktemp -d -p /var/tmp rdmakv-newcomer.XXXXXX)
trap 'as_root rm -rf --one-file-system "$bare"' EXIT
chmod 755 "$bare"
say "making a bare root in $bare"
as_root mmdebstrap --quiet --variant=apt --include=mount bookworm "$bare"

# What a clone would have, with the changes that are not yet committed.
as_root mkdir "$bare/rdmakv"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - |
    as_root tar -x --no-same-owner -C "$bare/rdmakv"

# Of this machine, it gets only the way to the package servers: names, proxies and whom to trust.
as_root cp --dereference --remove-destination /etc/hosts /etc/resolv.conf "$bare/etc/"
settings=(HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin:/sbin:/bin)
for name in {http,https,no}_proxy GOPROXY PIP_INDEX_URL; do
    [[ -z ${!name:-} ]] || settings+=("$name=${!name}")
done
for name in SSL_CERT_FILE PIP_CERT NODE_EXTRA_CA_CERTS; do
    [[ -f ${!name:-} ]] || continue
    as_root cp --dereference "${!name}" "$bare/etc/$name.pem"
    settings+=("$name=/etc/$name.pem")
done
# It shares this machine's network, where a package's service must not start.
printf '#!/bin/sh\nexit 101\n' | as_root install /dev/stdin "$bare/usr/sbin/policy-rc.d"

# in_bare COMMAND...: its mounts and processes end with it.
in_bare() {
    local began=$SECONDS
    say "in the bare root: $*"
    as_root env -i "${settings[@]}" unshare --mount --pid --fork --kill-child \
        "$root/tests/stress/enter-root" "$bare" /rdmakv "$@"
    say "in the bare root: $* passed in $((SECONDS - began)) s"
}

in_bare ./dev demo
in_bare ./dev test ${RKV_NEWCOMER_WORD:+-k "$RKV_NEWCOMER_WORD"}
