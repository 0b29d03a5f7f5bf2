# One contract, for each kind of link.
rkv_test(socket_contract_test LABEL native SOURCES contract.c socket_pair.c LIBRARIES rkv_common)
rkv_test(ring_contract_test LABEL native SOURCES contract.c ring_pair.c LIBRARIES rkv_common)
rkv_test(ring_test LABEL native SOURCES ring_test.c LIBRARIES rkv_common)
rkv_test(rdma_contract_test LABEL rdma SOURCES contract.c rdma_pair.c
         LIBRARIES rkv_verbs_rig rkv_common)
rkv_test(rdma_terms_test LABEL native SOURCES rdma_terms_test.c LIBRARIES rkv_common)
