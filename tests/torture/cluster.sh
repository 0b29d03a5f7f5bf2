# Faults against clusters on a real etcd, in network namespaces.

need_go
need_etcd
build release kvserver kvctl puppet history_client
build_checker

export RKV_SEED=${RKV_SEED:-$SRANDOM} RKV_CAMPAIGN=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
say "RKV_SEED=$RKV_SEED"
pytest=("$python" -m pytest -q -x -s --durations=0 --durations-min=5)
pytest+=(tests/e2e/test_cluster_{faults,links,failover,moves}.py)

if [[ $quick ]]; then
    RKV_FAULTS=16 "${pytest[@]}" -k many_faults
    return
fi
"${pytest[@]}" -m 'campaign and not lab'
