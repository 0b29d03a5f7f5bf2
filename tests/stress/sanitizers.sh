# The native tests, under ASan and UBSan and then under TSan.

if [[ $quick ]]; then
    # These have workers, the janitor and the disk's threads all busy at once.
    for flavour in asan tsan; do
        build "$flavour" kvserver puppet
        env RKV_BUILD="$(folder_of "$flavour")" TSAN_OPTIONS=halt_on_error=1 tests/support/dev/unrandomised \
            "$python" -m pytest -q tests/system/{server,cluster} -m 'not rdma and not lab' \
            -k 'survives_a_kill or only_on_disk or nonstop or SIGTERM'
    done
else
    "$root/dev" test asan tsan
fi
