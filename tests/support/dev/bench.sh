# ./dev bench [ARG...]

if [[ ${1:-} == --publish ]]; then
    need python3
    exec "$python" -B tests/bench/publish.py "${@:2}"
fi

# Exports $RKV_PEERS_PYTHON, which has Mooncake Store and InfiniStore, if they can be installed.
need_peers() {
    local folder=$cache/python-peers list=$root/tests/bench/baselines/peers.txt
    if ! cmp -s "$list" "$folder/installed"; then
        if ! (need_pypi "$folder" "$list"); then
            say "so the rows that compare with them will fail"
            return
        fi
        # Or each guest would compile them anew.
        "$folder/bin/python" -m compileall -qq -x '/(tests|pip|setuptools)/' "$folder/lib" || true
    fi
    export RKV_PEERS_PYTHON=$folder/bin/python
}

need_redis
need_etcd
need "${build_packages[@]}" "${bench_packages[@]}"
need_valkey
need_kvrocks
need_pypi "$cache/python-bench" "$root/tests/bench/baselines/requirements.txt"
export RKV_BENCH_PYTHON=$cache/python-bench/bin/python
need_feast
need_peers
need_rdma
build release common/all client/all server/all tests/bench/all
if address=$(rdma_address); then
    export RKV_TEST_ADDR=$address
fi
exec "$python" tests/bench/run.py "$@"
