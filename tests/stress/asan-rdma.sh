# The tests that need an RDMA device, under ASan and UBSan.

if [[ $quick ]]; then
    # Teardown is where verbs code goes wrong. These end connections in several ways.
    need_rdma
    build asan kvserver puppet
    with_rdma env RKV_BUILD="$(folder_of asan)" tests/support/dev/unrandomised "$python" -m pytest -q \
        tests/system/{server,cluster} -m rdma -k 'killed_servers or SIGTERM'
else
    "$root/dev" test asan_rdma
fi
