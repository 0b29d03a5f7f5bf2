# Each takes a server's URL. They use only the public header and the shared library.
foreach(example hello counter blocks event_loop)
    add_executable(example_${example} ${example}.c)
    target_link_libraries(example_${example} PRIVATE rdmakv)
    set_target_properties(example_${example} PROPERTIES
        OUTPUT_NAME ${example}
        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples
    )
endforeach()
