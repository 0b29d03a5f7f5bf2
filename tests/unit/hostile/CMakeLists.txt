# The linker takes world.c's rkv_arena_write, and a mutant's own file, in place of rkv_engine's.
add_library(rkv_hostile OBJECT oracle.c world.c)
target_link_options(rkv_hostile INTERFACE -Wl,--wrap=getentropy,--wrap=clock_gettime)
add_library(rkv_hostile_readers OBJECT readers.c)
add_library(rkv_hostile_mutant OBJECT hostile_test.c)
target_compile_definitions(rkv_hostile_mutant PRIVATE MUTANT)
set(libraries rkv_hostile rkv_reader rkv_engine rkv_common rkv_test_scratch)

rkv_test(hostile_memory LABEL native SOURCES hostile_test.c
         LIBRARIES rkv_hostile_readers ${libraries})

# The same test must fail when the line of `file` that ends in this comment is gone. A mutant is no
# part of the product, so sanitizers have nothing to find in it.
function(hostile_mutant file comment)
    if(RKV_SANITIZE)
        return()
    endif()
    string(REGEX REPLACE ".*: " "" name ${comment})
    string(REPLACE " " "_" name hostile_mutant_${name})
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name})
    rkv_mutate(${file} "${comment}" ${folder})

    if(file MATCHES "\\.c$")
        rkv_test(${name} LABEL native SOURCES ${folder}/${file}
                 LIBRARIES rkv_hostile_readers rkv_hostile_mutant ${libraries})
    else()
        rkv_test(${name} LABEL native SOURCES readers.c LIBRARIES rkv_hostile_mutant ${libraries})
        target_include_directories(${name} BEFORE PRIVATE ${folder})
    endif()
    target_compile_options(${name} PRIVATE -Wno-unused -Wno-unused-parameter)
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

hostile_mutant(server/cache/cache.c "step: retire")
hostile_mutant(server/cache/index.c "step: spoil")
hostile_mutant(server/cache/index.c "check: sorted bucket")
hostile_mutant(client/reader/lookup.h "check: computed seal")
hostile_mutant(client/reader/lookup.h "check: stored seal")
hostile_mutant(client/reader/lookup.h "check: bucket checksum")
hostile_mutant(client/reader/lookup.h "check: overflow seal")
hostile_mutant(client/reader/lookup.h "check: scope")
hostile_mutant(client/reader/chunks.h "check: chunk checksum")
