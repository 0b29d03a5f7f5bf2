# Faults against clusters on a real etcd: in network namespaces, and over RDMA between lab guests.

need_go
need_etcd
[[ $quick ]] || need_lab
build release kvserver kvctl puppet history_client call_relay
build_checker

export RKV_SEED=${RKV_SEED:-$SRANDOM} RKV_CAMPAIGN=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
say "RKV_SEED=$RKV_SEED"
pytest=("$python" -m pytest -q -x -s --durations=0 --durations-min=5)
pytest+=(tests/system/cluster/test_cluster_{faults,links,failover,moves}.py)

if [[ $quick ]]; then
    RKV_FAULTS=16 "${pytest[@]}" -k many_faults
    return
fi
"${pytest[@]}" -m 'campaign and not lab'
tests/support/lab/vm --pair "${pytest[@]}" -m 'campaign and lab'

folder=$root/build/torture/cluster-power-cut
say "after a failure, the disk image and the history stay in $folder"
rm -rf "$folder"
mkdir -p "$folder"
"$python" tests/stress/cut_power.py "$folder" "${RKV_CUTS:-3}" "$RKV_SEED" "$checker" cluster
rm -rf "$folder"
