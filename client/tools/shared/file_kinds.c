#include "client/tools/shared/file_kinds.h"

#include "common/base/util.h"

#define MARK(text)                                                                                 \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }

static const char utf32[] = "this is UTF-32 text; convert it with `iconv -f UTF-32 -t UTF-8`";
static const char utf16[] = "this is UTF-16 text; convert it with `iconv -f UTF-16 -t UTF-8`";
static const char rdb[] = "this is an RDB file of Redis or Valkey; give it to `kvctl import`";
static const char lmdb[] = "this is an LMDB file, as in a data directory or a backup; to restore "
                           "one, start kvserver with its folder as --data-dir";

static const struct {
    size_t offset;
    struct rkv_bytes mark;
    const char *advice;
} kinds[] = {
    {0, MARK("\xff\xfe\0\0"), utf32},
    {0, MARK("\0\0\xfe\xff"), utf32},
    {0, MARK("\xff\xfe"), utf16},
    {0, MARK("\xfe\xff"), utf16},
    {0, MARK("\x1f\x8b"), "this is compressed; unpack it with `gzip -dc`"},
    {0, MARK("\3757zXZ"), "this is compressed; unpack it with `xz -dc`"},
    {0, MARK("\x28\xb5\x2f\xfd"), "this is compressed; unpack it with `zstd -dc`"},
    {0, MARK("\x04\x22\x4d\x18"), "this is compressed; unpack it with `lz4 -dc`"},
    {0, MARK("BZh"), "this is compressed; unpack it with `bzip2 -dc`"},
    {0, MARK("PK\3\4"), "this is a zip archive; unpack it with `unzip -p`"},
    {257, MARK("ustar\0"), "this is a tar archive; unpack it with `tar -xf`"},
    {257, MARK("ustar  \0"), "this is a tar archive; unpack it with `tar -xf`"},
    {0, MARK("REDIS0"), rdb},
    {0, MARK("VALKEY0"), rdb},
    {16, MARK("\xde\xc0\xef\xbe"), lmdb},
    {0, MARK("SQLite format 3"), "this is an SQLite database; export its rows as JSON Lines"},
    {0, MARK("PAR1"), "this is a Parquet file; export its rows as JSON Lines"},
};

/* Each command of an append-only file begins with its count of words, as in "*3". */
static bool begins_redis_command(struct rkv_bytes line)
{
    const char *text = line.data;
    size_t at = 1;
    while (at < line.size && text[at] >= '0' && text[at] <= '9')
        at++;
    return line.size > 1 && text[0] == '*' && at == line.size;
}

const char *rkv_foreign_file(struct rkv_bytes first_line)
{
    const uint8_t *data = first_line.data;
    for (size_t i = 0; i < RKV_COUNT(kinds); i++)
        if (first_line.size >= kinds[i].offset + kinds[i].mark.size &&
            memcmp(data + kinds[i].offset, kinds[i].mark.data, kinds[i].mark.size) == 0)
            return kinds[i].advice;
    if (begins_redis_command(first_line))
        return "this is Redis's protocol, as in an append-only file; send it to the server's "
               "--resp-port with `redis-cli --pipe`";
    return NULL;
}
