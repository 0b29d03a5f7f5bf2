# Concurrent client processes on few keys, with their transports mixed in each history.

need_go
need_rdma
build release kvserver puppet history_client
build_checker

seconds=30
[[ ! $quick ]] || seconds=1
seed=${RKV_SEED:-$SRANDOM}
histories=$root/build/torture/linearizability
say "RKV_SEED=$seed; a history that fails stays in $histories"

# Natively the processes race at full speed; on a device, RDMA clients join them.
check_histories "$histories" "$seconds" "$seed" local tcp
check_histories "$histories" ${quick:+--sample} "$seconds" "$seed" rdma local rdma tcp
