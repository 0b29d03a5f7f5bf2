# ./dev hosts COMMAND ADDRESS [OPTION...]

# What either host needs. The first runs this on the second.
prepare() {
    need_redis
    need "${build_packages[@]}" "${bench_packages[@]}"
    build release
}

if [[ ${1:-} == --prepare ]]; then
    prepare
    exit
fi
if address=$(rdma_address); then
    export RKV_TEST_ADDR=$address
fi
need python3
# With anything less, the program says what is wrong.
if (($# >= 2)) && [[ $address && $1 != -* ]]; then
    need "${test_packages[@]}"
    need_promtool
    need_etcd
    need_redis_clients
    need_go
    prepare
    build_checker >/dev/null
    say "preparing the other host"
    eval "$1" '"$(printf %q "$root/dev") hosts --prepare"' ||
        die "that failed; it needs this checkout at $root, and '$1' must ask for no password"
fi
exec "$python" -B tests/bench/hosts.py "$@"
