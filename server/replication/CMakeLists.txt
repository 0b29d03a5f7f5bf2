# Copying between servers: a primary's log to its replicas, and slots to their next owner.
add_library(rkv_replication STATIC
    fetcher.c follow.c job.c primary_conn.c progress.c promises.c purge.c receiver.c repairer.c
    sender.c value_read.c worker.c
)
target_link_libraries(rkv_replication PUBLIC rkv_engine rkv_disk rkv_common)
