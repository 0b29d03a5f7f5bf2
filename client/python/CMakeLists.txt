# The Python package's compiled part, with the library linked in.

if(NOT SKBUILD AND NOT Python_EXECUTABLE AND EXISTS /usr/bin/python3)
    set(Python_EXECUTABLE /usr/bin/python3) # the one that runs the tests
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

python_add_library(rdmakv_python MODULE WITH_SOABI
    native/batch.c
    native/buffers.c
    native/calls.c
    native/connection.c
    native/dlpack.c
    native/errors.c
    native/hashes.c
    native/hold.c
    native/memory.c
    native/module.c
    native/namespaces.c
    native/overlap.c
    native/parts.c
    native/prefix.c
    native/scan.c
    native/ttls.c
    native/turns.c
    native/watch.c
)
target_link_libraries(rdmakv_python PRIVATE rdmakv_static)
# Keeps its copy of the library apart from any librdmakv.so in the same process.
target_link_options(rdmakv_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(rdmakv_python PROPERTIES OUTPUT_NAME _native)

if(SKBUILD)
    install(TARGETS rdmakv_python LIBRARY DESTINATION rdmakv)
    return()
endif()

# For tests and benchmarks, the whole package can be imported from python/ in the build folder.
set(package ${PROJECT_BINARY_DIR}/python/rdmakv)
set_target_properties(rdmakv_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS rdmakv/*.py*)
foreach(module ${modules})
    get_filename_component(name ${module} NAME)
    file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()
