# ./dev demo

need "${build_packages[@]}"
need_rdma
say "building"
build_product
rdma_address >/dev/null ||
    say "this machine has no RDMA device, so an emulated guest with soft-RoCE boots to run the demo"
with_rdma "$root/tests/support/dev/show" "$root/build/bin"
