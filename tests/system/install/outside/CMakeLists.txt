# A user's project. It takes rdmakv from a git URL if given one, and else from an installed package.
cmake_minimum_required(VERSION 3.21)
project(outside LANGUAGES C CXX)

if(REPOSITORY)
    include(FetchContent)
    FetchContent_Declare(rdmakv GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
    FetchContent_MakeAvailable(rdmakv)
else()
    find_package(rdmakv 0.1 REQUIRED)
endif()

add_executable(hello_c hello.c)
target_link_libraries(hello_c PRIVATE rdmakv::rdmakv)
add_executable(hello_cpp hello.cpp)
target_link_libraries(hello_cpp PRIVATE rdmakv::rdmakv)
add_executable(hello_static hello.c)
target_link_libraries(hello_static PRIVATE rdmakv::rdmakv_static)
