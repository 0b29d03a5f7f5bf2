add_library(rkv_client_fixture STATIC fixture.c)
target_link_libraries(rkv_client_fixture PUBLIC rkv_test_scratch rkv_test_support rdmakv)

# A program that takes its transport as an argument, and runs once on each. The test on the
# default, local, has the program's own name, which is how the seeded campaign finds it.
function(rkv_client_test name)
    add_executable(client_${name} ${name}.c)
    target_link_libraries(client_${name} PRIVATE rkv_client_fixture)
    foreach(transport local tcp rdma)
        set(test client_${name}_${transport})
        string(REGEX REPLACE _local$ "" test ${test})
        add_test(NAME ${test} COMMAND client_${name} ${transport})
        if(transport STREQUAL rdma)
            set_tests_properties(${test} PROPERTIES LABELS rdma TIMEOUT 600)
        else()
            set_tests_properties(${test} PROPERTIES LABELS native TIMEOUT 300)
        endif()
    endforeach()
endfunction()

foreach(name operations sizes async failures model examples prefix watch hashes)
    rkv_client_test(${name})
endforeach()
target_compile_definitions(client_examples PRIVATE RKV_EXAMPLES="${PROJECT_BINARY_DIR}/examples")
add_dependencies(client_examples example_hello example_counter example_blocks example_event_loop)

rkv_test(client_bad_server LABEL native SOURCES bad_server.c mock.c
    LIBRARIES rdmakv_static rkv_test_support)
rkv_test(client_renewal LABEL native SOURCES renewal.c LIBRARIES rdmakv_static)
rkv_test(client_parts LABEL native SOURCES parts.c LIBRARIES rdmakv_static m)

add_test(NAME client_interface COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/interface.sh
    ${PROJECT_SOURCE_DIR}/include/rdmakv.h $<TARGET_FILE:rdmakv>)
set_tests_properties(client_interface PROPERTIES LABELS native TIMEOUT 300)

add_executable(cluster_client shards.c)
target_link_libraries(cluster_client PRIVATE rkv_client_fixture)
foreach(transport local tcp rdma)
    add_test(NAME cluster_client_${transport} COMMAND cluster_client ${transport})
endforeach()
set_tests_properties(cluster_client_local cluster_client_tcp PROPERTIES LABELS native TIMEOUT 300)
set_tests_properties(cluster_client_rdma PROPERTIES LABELS rdma TIMEOUT 600)

# The rest of the suite has the limits of one adapter. Both ways of moving values meet the others'.
foreach(adapter bnxt_re irdma irdma-gen1 mana)
    add_test(NAME strict_sizes_${adapter} COMMAND client_sizes rdma *_by_the_adapter)
    add_test(NAME strict_link_${adapter} COMMAND rdma_link_test)
    set_tests_properties(strict_sizes_${adapter} strict_link_${adapter} PROPERTIES
        LABELS rdma TIMEOUT 600 ENVIRONMENT RKV_STRICT=${adapter})
endforeach()
