/* Reading and writing hashes. */
#include <stdlib.h>

#include "client/tools/kvctl/command.h"

enum rkv_status rkv_ctl_get_hash(struct rkv_ctl *ctl)
{
    struct rkv_bytes key = rkv_word_bytes(ctl->operands[0]);
    size_t count = ctl->operand_count - 1;
    struct rkv_field *named = calloc(count + 1, sizeof *named);
    if (!named)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    for (size_t i = 0; i < count; i++)
        named[i].name = rkv_word_bytes(ctl->operands[1 + i]);
    const struct rkv_field *fields = named;
    enum rkv_status status =
        rkv_ctl_check(ctl, count ? rkv_get_fields(ctl->client, key, named, count)
                                 : rkv_get_hash(ctl->client, key, &fields, &count));
    bool lacks_one = false;
    for (size_t i = 0; status == RKV_OK && i < count; i++) {
        lacks_one |= !fields[i].value.data;
        if (fields[i].value.data)
            rkv_ctl_item(ctl, (struct rkv_bytes[]){fields[i].name, fields[i].value}, 2);
    }
    free(named);
    return lacks_one ? RKV_NOT_FOUND : status;
}

enum rkv_status rkv_ctl_put_hash(struct rkv_ctl *ctl)
{
    size_t count = ctl->operand_count / 2;
    if (ctl->operand_count % 2 == 0)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "put-hash takes a key and pairs, but the last field has no value");
    struct rkv_field *fields = calloc(count, sizeof *fields);
    if (!fields)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    for (size_t i = 0; i < count; i++)
        fields[i] = (struct rkv_field){rkv_word_bytes(ctl->operands[1 + 2 * i]),
                                       rkv_word_bytes(ctl->operands[2 + 2 * i])};
    struct rkv_buffer packed = {0};
    enum rkv_status status = rkv_ctl_check(ctl, rkv_pack_hash(fields, count, &packed));
    free(fields);
    if (status != RKV_OK)
        return status;
    struct rkv_op op = RKV_OP_INIT;
    op.kind = RKV_OP_PUT;
    op.flags = RKV_HASH | (ctl->options[RKV_CTL_IF_ABSENT].given ? RKV_IF_ABSENT : 0);
    op.key = rkv_word_bytes(ctl->operands[0]);
    op.value = (struct rkv_bytes){packed.data, packed.size};
    op.ttl_ms = ctl->options[RKV_CTL_TTL].number;
    status = rkv_ctl_check(ctl, rkv_run(ctl->client, &op, 1));
    free(packed.data);
    return status == RKV_OK ? op.result.status : status;
}
