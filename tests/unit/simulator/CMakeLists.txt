# The product's decisions are built again here, with few slots and shards, so that a turn is quick.
set(product
    common/base/error.c common/base/status.c common/base/text.c common/cluster/map.c
    server/cluster/admin/plan.c server/cluster/admin/shares.c server/cluster/config.c
    server/cluster/decider.c server/cluster/member/assignment.c server/cluster/member/failover.c
    server/cluster/member/health.c server/cluster/member/moves.c server/cluster/member/ownership.c
    server/cluster/member/presence.c server/cluster/member/primary.c server/cluster/member/turn.c
    server/cluster/member/replacement.c server/cluster/spares.c
    server/engine/authority.c server/replication/progress.c server/replication/promises.c
)
add_compile_definitions(RKV_SLOTS=8 RKV_SHARDS_MAX=3)
add_link_options(-Wl,--wrap=clock_gettime,--wrap=rkv_progress_update)
list(TRANSFORM product PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE sources)
add_library(rkv_simulated STATIC ${sources})
set_target_properties(rkv_simulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_library(rkv_simulator OBJECT
    clients.c etcd.c faults.c follower.c main.c process.c source.c store.c stream.c world.c
)
add_executable(cluster_simulator)
target_link_libraries(cluster_simulator PRIVATE rkv_simulator rkv_simulated)
add_test(NAME cluster_simulator COMMAND cluster_simulator --faults 10000)
# This seed delivers a replica's first request to follow after its second.
add_test(NAME cluster_simulator_late_follow COMMAND cluster_simulator --seed 20272622 --faults 1)
# In this one, a write's second copy is a record that its replica recovered after a crash.
add_test(NAME cluster_simulator_recovered_copy COMMAND cluster_simulator --seed 30272084 --faults 1)
set_tests_properties(cluster_simulator cluster_simulator_late_follow
    cluster_simulator_recovered_copy
    PROPERTIES LABELS native TIMEOUT 1200)
if(RKV_SANITIZE OR CMAKE_CROSSCOMPILING)
    return()
endif()

# Each line that ends in a comment "check: NAME" makes a mutant without that line, whose file the
# linker takes in place of rkv_simulated's. tests/stress/simulator.sh requires that each is caught.
add_custom_target(cluster_mutants)
foreach(file ${product})
    file(READ ${PROJECT_SOURCE_DIR}/${file} text)
    string(REGEX MATCHALL "check: [a-z ]+[a-z]" comments "${text}")
    foreach(comment ${comments})
        string(REPLACE "check: " "" name ${comment})
        string(REPLACE " " "_" name cluster_mutant_${name})
        set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
        rkv_mutate(${file} "${comment}" ${folder})
        add_executable(${name} EXCLUDE_FROM_ALL ${folder}/${file})
        target_link_libraries(${name} PRIVATE rkv_simulator rkv_simulated)
        target_compile_options(${name} PRIVATE -Wno-unused -Wno-unused-parameter)
        set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
        add_dependencies(cluster_mutants ${name})
    endforeach()
endforeach()
