# ./dev bench [ARG...]

need_redis
need "${build_packages[@]}" "${bench_packages[@]}"
need_valkey
need_pypi "$cache/python-bench" "$root/tests/bench/baselines/requirements.txt"
export RKV_BENCH_PYTHON=$cache/python-bench/bin/python
need_rdma
build release common/all client/all server/all tests/bench/all
if address=$(rdma_address); then
    export RKV_TEST_ADDR=$address
fi
exec "$python" tests/bench/run.py "$@"
