# Apart, since it needs no engine, and so can be fuzzed.
add_library(rkv_resp_syntax STATIC protocol/glob.c protocol/numbers.c protocol/parser.c)
target_link_libraries(rkv_resp_syntax PUBLIC rkv_common)

add_library(rkv_resp OBJECT
    call.c carry.c client.c command.c deadlines.c dispatch.c input.c memory.c port.c queue.c
    receive.c redirect.c transact.c turn.c
    commands/about.c commands/clients.c commands/cluster.c commands/expiry.c commands/keys.c
    commands/listing.c commands/multi.c commands/session.c commands/set.c commands/strings.c
    commands/get.c
    commands/table.c
    protocol/output.c
)
target_link_libraries(rkv_resp PUBLIC rkv_resp_syntax rkv_shards rkv_engine rkv_common)
