add_library(rkv_takeover OBJECT control.c fd_store.c predecessor.c successor.c terms.c)
target_link_libraries(rkv_takeover PUBLIC rkv_report rkv_common)
