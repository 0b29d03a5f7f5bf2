#include "server/frontend/redis/script/shebang.h"

#include "server/frontend/redis/command.h"

#define FLAGS_OPTION "flags="

/* Takes what comes before the next of the separators off `rest`, and that separator too. */
static struct rkv_bytes take_until(struct rkv_bytes *rest, const char *separators)
{
    const char *text = rest->data;
    size_t length = 0;
    while (length < rest->size && !strchr(separators, text[length]))
        length++;
    size_t taken = rkv_min(length + 1, rest->size);
    *rest = (struct rkv_bytes){text + taken, rest->size - taken};
    return (struct rkv_bytes){text, length};
}

static bool take_prefix(struct rkv_bytes *text, const char *prefix)
{
    size_t length = strlen(prefix);
    if (text->size < length || memcmp(text->data, prefix, length) != 0)
        return false;
    *text = (struct rkv_bytes){(const char *)text->data + length, text->size - length};
    return true;
}

static bool read_flags(struct rkv_bytes list, unsigned *flags, struct rkv_output *out)
{
    static const char *const names[] = {"no-writes", "allow-oom", "allow-stale", "no-cluster",
                                        "allow-cross-slot-keys"};
    while (list.size) {
        struct rkv_bytes name = take_until(&list, ",");
        unsigned bit = 0;
        while (bit < RKV_COUNT(names) && !rkv_bytes_equal(name, rkv_word(names[bit])))
            bit++;
        if (bit == RKV_COUNT(names)) {
            rkv_reply_error(out, "ERR Unexpected flag in script shebang: %.*s", RKV_QUOTED(name));
            return false;
        }
        *flags |= 1U << bit;
    }
    return true;
}

bool rkv_shebang_read(struct rkv_bytes *source, unsigned *flags, struct rkv_output *out)
{
    struct rkv_bytes line = *source;
    *flags = RKV_SCRIPT_CROSS_SLOT;
    if (!take_prefix(&line, "#!"))
        return true;
    const char *end = memchr(source->data, '\n', source->size);
    if (!end) {
        rkv_reply_error(out, "ERR Invalid script shebang");
        return false;
    }
    line = (struct rkv_bytes){source->data, (size_t)(end - (const char *)source->data)};
    *source = (struct rkv_bytes){end, source->size - line.size};
    *flags = RKV_SCRIPT_HAS_SHEBANG;
    struct rkv_bytes word = take_until(&line, " \t\r");
    if (!rkv_bytes_equal(word, rkv_word("#!lua"))) {
        rkv_reply_error(out, "ERR Unexpected engine in script shebang: %.*s", RKV_QUOTED(word));
        return false;
    }
    while (line.size) {
        word = take_until(&line, " \t\r");
        if (word.size && !take_prefix(&word, FLAGS_OPTION)) {
            rkv_reply_error(out, "ERR Unknown lua shebang option: %.*s", RKV_QUOTED(word));
            return false;
        }
        if (!read_flags(word, flags, out))
            return false;
    }
    return true;
}
