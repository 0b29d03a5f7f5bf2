# The native tests, under ASan and UBSan and then under TSan, and concurrent histories under TSan.

need_go
build_checker
export TSAN_OPTIONS=halt_on_error=1

seconds=10
if [[ $quick ]]; then
    seconds=0
    # These have workers, the janitor and the disk's threads all busy at once.
    for flavour in asan tsan; do
        build "$flavour" kvserver puppet
        RKV_BUILD=$(folder_of "$flavour") tests/support/dev/unrandomised "$python" -m pytest -q \
            -n 2 tests/system/server -m 'not rdma and not lab' \
            -k 'survives_a_kill or only_on_disk or nonstop or SIGTERM or many_workers'
    done
else
    "$root/dev" test asan tsan
fi

build tsan kvserver puppet history_client
seed=${RKV_SEED:-$SRANDOM}
histories=$root/build/torture/sanitizers
say "RKV_SEED=$seed; a history that fails stays in $histories"
RKV_BUILD=$(folder_of tsan) check_histories "$histories" ${quick:+--sample} "$seconds" "$seed" local tcp
