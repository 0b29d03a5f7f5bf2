pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_link_options(-fno-lto) # see server/CMakeLists.txt

# rkv_test(NAME LABEL native|rdma SOURCES ... LIBRARIES ...): a cmocka program that ctest runs.
# An "rdma" test needs a device, whose address it finds in $RKV_TEST_ADDR.
function(rkv_test name)
    cmake_parse_arguments(arg "" LABEL "SOURCES;LIBRARIES" ${ARGN})
    add_executable(${name} ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} PkgConfig::cmocka)
    if(CMAKE_CROSSCOMPILING_EMULATOR)
        target_link_libraries(${name} PRIVATE rkv_qemu_user)
    endif()
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 300)
    if(CMAKE_CURRENT_SOURCE_DIR MATCHES "/tests/unit/[^/]+$")
        set_property(TEST ${name} APPEND PROPERTY LABELS unit)
    endif()
    if(RKV_SANITIZE OR CMAKE_CROSSCOMPILING)
        set_tests_properties(${name} PROPERTIES TIMEOUT 1200)
    endif()
endfunction()

# Copies a file of the product to the same path under `folder`, with each match of `pattern` replaced.
function(rkv_patch file pattern replacement folder)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
    file(READ ${PROJECT_SOURCE_DIR}/${file} original)
    string(REGEX REPLACE "${pattern}" "${replacement}" patched "${original}")
    if(patched STREQUAL original)
        message(FATAL_ERROR "${folder} needs a match of \"${pattern}\" in ${file}")
    endif()
    file(WRITE ${folder}/new "${patched}")
    configure_file(${folder}/new ${folder}/${file} COPYONLY)
endfunction()

# The same, less the line that ends in a comment.
function(rkv_mutate file comment folder)
    rkv_patch(${file} "[^\n]*/\\* ${comment} \\*/\n" "" ${folder})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
foreach(suite ${suites})
    get_filename_component(folder ${suite} DIRECTORY)
    add_subdirectory(${folder})
endforeach()
