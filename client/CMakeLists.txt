# The client library and the programs built on it.

# The lookup alone, which tests also drive against hostile memory.
add_library(rkv_reader OBJECT reader/reader.c reader/tokens.c)
target_link_libraries(rkv_reader PUBLIC rkv_common)
