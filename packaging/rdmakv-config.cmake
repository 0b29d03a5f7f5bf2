# find_package(rdmakv) gives rdmakv::rdmakv, which is shared, and rdmakv::rdmakv_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/rdmakv-targets.cmake)
