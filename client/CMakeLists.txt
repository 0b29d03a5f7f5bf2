# The client library and the programs built on it.

# The lookup alone, which tests also drive against hostile memory.
add_library(rkv_reader OBJECT reader/reader.c reader/tokens.c)
target_link_libraries(rkv_reader PUBLIC rkv_common)

add_library(rkv_client OBJECT
    api/batch.c
    api/calls.c
    api/check.c
    api/client.c
    api/commands.c
    api/deadlines.c
    api/errors.c
    api/hash.c
    api/namespaces.c
    api/pages.c
    api/prefix.c
    api/register.c
    api/renewal.c
    api/scan.c
    api/survey.c
    api/wait.c
    api/watcher.c
    connect/detour.c
    connect/dial.c
    connect/local.c
    connect/session.c
    connect/tls_options.c
    connect/url.c
    node/assignment.c
    node/copy.c
    node/download.c
    node/driver.c
    node/node.c
    node/queues.c
    node/read_queue.c
    node/replies.c
    node/requests.c
    node/staging.c
    node/task.c
    node/failover.c
    node/use.c
    rails/rail.c
    rails/rails.c
    router/follow.c
    router/nodes.c
    router/replicas.c
    router/route.c
    router/router.c
    router/search.c
    router/settle.c
    values/pool.c
    values/sink.c
)
target_link_libraries(rkv_client PUBLIC rkv_common)

add_library(rdmakv SHARED)
add_library(rdmakv_static STATIC)
foreach(library rdmakv rdmakv_static)
    target_sources(${library} PRIVATE
        $<TARGET_OBJECTS:rkv_client> $<TARGET_OBJECTS:rkv_reader> $<TARGET_OBJECTS:rkv_common>)
    # By name, so that a project that links the installed archive need not run pkg-config.
    target_link_libraries(${library} PRIVATE
        "$<BUILD_INTERFACE:PkgConfig::verbs;PkgConfig::sodium;PkgConfig::openssl>"
        "$<INSTALL_INTERFACE:rdmacm;ibverbs;sodium;ssl;crypto>" Threads::Threads)
    target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME rdmakv)
    add_library(rdmakv::${library} ALIAS ${library})
endforeach()
# The map names each of the header's functions, gives it a version, and hides all else.
set_target_properties(rdmakv PROPERTIES
    VERSION ${PROJECT_VERSION}
    SOVERSION 0 # whatever the release, since each runs the programs of those before it
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/rdmakv.map
)
target_link_options(rdmakv PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/rdmakv.map)
# A lookup's thread may outlive its client, so dlclose() must leave the code in place.
target_link_options(rdmakv PRIVATE LINKER:-z,nodelete)

if(NOT RKV_CLIENT_ONLY)
    add_subdirectory(tools)
endif()
if(RKV_BUILD_TESTS)
    add_subdirectory(examples)
endif()
# Python does not load a module that was built with a sanitizer, or for another machine.
if(SKBUILD OR (RKV_BUILD_TESTS AND NOT RKV_SANITIZE AND NOT CMAKE_CROSSCOMPILING))
    add_subdirectory(python)
endif()
