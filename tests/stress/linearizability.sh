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
for transports in "local tcp" "rdma local rdma tcp"; do
    rm -rf "$histories"
    mkdir -p "$histories"
    read -ra words <<<"$transports"
    record=(env PYTHONPATH="$root/tests/support" "$python" tests/stress/record_histories.py)
    record+=("$histories" "$seconds" "$seed" "${words[@]}")
    if [[ $transports == *rdma* ]]; then with_rdma "${record[@]}"; else "${record[@]}"; fi

    "$checker" -evicts "$histories"/evicting-*
    rm "$histories"/evicting-*
    "$checker" "$histories"/*
done
rm -rf "$histories"
