# One contract, for each kind of link.
rkv_test(socket_contract_test LABEL native SOURCES contract.c socket_pair.c LIBRARIES rkv_common)
rkv_test(tls_contract_test LABEL native SOURCES contract.c tls_pair.c LIBRARIES rkv_common)
rkv_test(ring_contract_test LABEL native SOURCES contract.c ring_pair.c LIBRARIES rkv_common)
rkv_test(ring_test LABEL native SOURCES ring_test.c LIBRARIES rkv_common)
rkv_test(rdma_contract_test LABEL rdma SOURCES contract.c rdma_pair.c
         LIBRARIES rkv_verbs_rig rkv_common)
rkv_test(rdma_terms_test LABEL native SOURCES rdma_terms_test.c LIBRARIES rkv_common)

# The same, as a release with a later version would build it.
set(later ${CMAKE_CURRENT_BINARY_DIR}/later)
rkv_patch(common/link/rdma_terms.h "(#define RKV_RDMA_VERSION) ([0-9]+)" "\\1 (\\2 + 1)" ${later})
set(sources link/rdma_terms.c base/error.c base/text.c)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/common/)
rkv_test(rdma_terms_later_test LABEL native SOURCES rdma_terms_test.c ${sources})
target_include_directories(rdma_terms_later_test BEFORE PRIVATE ${later})
set_target_properties(rdma_terms_later_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
