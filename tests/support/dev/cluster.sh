# ./dev cluster [--lab] [up [rdma|tcp] | failover [rdma|tcp] | down | test]

in_lab=''
[[ ${1:-} != --lab ]] || { in_lab=yes && shift; }
(($#)) || set -- up
case $* in
up | 'up rdma' | 'up tcp' | failover | 'failover rdma' | 'failover tcp' | down) job=("$root/docker/cluster" "$@") ;;
test) job=("$root/tests/system/docker/check") ;;
*)
    say "usage: ./dev cluster [--lab] [up [rdma|tcp] | failover [rdma|tcp] | down | test]"
    exit 2
    ;;
esac

if [[ ! $in_lab ]] && ! docker info >/dev/null 2>&1; then
    say "no Docker engine answers here (see 'docker info')"
    in_lab=yes
fi
if [[ ! $in_lab && $1 == test ]] && ! modprobe --dry-run --quiet rdma_rxe 2>/dev/null; then
    say "this kernel has no rdma_rxe module, which the test needs"
    in_lab=yes
fi
if [[ ! $in_lab ]]; then
    need iproute2 kmod
    docker compose version >/dev/null 2>&1 || command -v docker-compose >/dev/null || need docker-compose
    exec "${job[@]}"
fi
if [[ $1 == down ]]; then
    say "a cluster in the lab ends with its guest, so there is nothing to remove"
    exit 0
fi

# Unpacked, not installed: the package would start a daemon here, and change the firewall.
unpack_engine() (
    cd "$1" || exit
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download docker.io containerd runc
    for package in ./*.deb; do dpkg-deb -x "$package" .; done
    rm ./*.deb
)

# make_base PACKAGES FOLDER: a root file system that holds the packages, since the guest has no network.
make_base() {
    mmdebstrap --quiet --variant=essential --include="passwd,mawk,$1" \
        --dpkgopt='path-exclude=/usr/share/'{doc,man,locale,info}'/*' bookworm "$2/root.tar"
}

say "using Docker in an emulated guest; the cluster ends with it, and it takes minutes to start"
need_lab
need docker-compose mmdebstrap uidmap libseccomp2 libdevmapper1.02.1
[[ -d $cache/engine-$(uname -m) ]] || update_package_lists
cached "engine-$(uname -m)" unpack_engine
inputs=("$made")
for list in run build etcd; do
    packages=$(paste -sd, "$root/docker/packages/$list.txt")
    [[ $list != build ]] || packages+=,ccache
    cached "base-$(uname -m)-$(sha256sum <<<"$packages" | cut -c -12)" make_base "$packages"
    inputs+=("$made")
done
say "compiling here, for the guest to reuse"
"$root/tests/system/docker/precompile" "${inputs[2]}" "$root/build/docker"
exec "$root/tests/support/lab/vm" --cpus "${RKV_CLUSTER_CPUS:-2}" --timeout 5400 \
    ${RKV_CLUSTER_DISK:+--disk "$RKV_CLUSTER_DISK"} \
    "$root/tests/system/docker/with-engine" "${inputs[@]}" "$root/build/docker" "${job[@]}"
