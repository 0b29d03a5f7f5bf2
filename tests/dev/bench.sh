# ./dev bench [ARG...]

# Debian starts a service when it installs Redis, and the benchmarks run their own.
had_redis=yes
is_installed redis-server || had_redis=
need "${build_packages[@]}" "${bench_packages[@]}"
if [[ -z $had_redis ]] && is_installed redis-server; then
    say "turning off the redis-server service that came with the package"
    as_root invoke-rc.d redis-server stop >/dev/null 2>&1 || say "it had not started"
    as_root update-rc.d redis-server disable >/dev/null 2>&1 || say "could not disable it at boot"
fi
need_rdma
build release common/all client/all server/all tests/bench/all
if address=$(rdma_address); then
    export RKV_TEST_ADDR=$address
fi
exec "$python" tests/bench/run.py "$@"
