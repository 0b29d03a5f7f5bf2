# rkv_fuzzer(NAME LIBRARY...): NAME.c as a libFuzzer program, which `./dev torture fuzz` runs.
# Other builds only compile it, so that it cannot rot.
function(rkv_fuzzer name)
    if(RKV_SANITIZE MATCHES fuzzer)
        add_executable(${name} ${name}.c)
        target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    else()
        add_library(${name} OBJECT ${name}.c)
    endif()
    target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

rkv_fuzzer(frames_fuzz rkv_common)
rkv_fuzzer(commands_fuzz rkv_server rkv_common)
rkv_fuzzer(resp_fuzz rkv_resp_syntax rkv_common)
rkv_fuzzer(rdb_fuzz rkv_rdb rkv_common)
