/* A write and fdatasync, one after another along a file that is written beforehand, so that no sync
 * has to record a new size or extent. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/baselines/baseline.h"

#define RECORD_BYTES 128

static void write_at(int file, const void *data, size_t bytes, uint64_t offset)
{
    rkv_require(pwrite(file, data, bytes, (off_t)offset) == (ssize_t)bytes, "write");
}

int main(int argc, char **argv)
{
    static struct rkv_histogram latency;
    rkv_require(argc == 4, "usage: bare_sync NEW_FILE buffered|direct OPS");
    bool direct = strcmp(argv[2], "direct") == 0;
    uint64_t ops = rkv_baseline_number(argv[3]);
    size_t bytes = direct ? RKV_PAGE_BYTES : RECORD_BYTES;
    uint8_t *page = rkv_baseline_memory(RKV_PAGE_BYTES);

    int file = open(argv[1], O_WRONLY | O_CREAT | O_EXCL | (direct ? O_DIRECT : 0), 0600);
    rkv_require(file >= 0, "create the file");
    for (uint64_t offset = 0; offset < ops * bytes; offset += RKV_PAGE_BYTES)
        write_at(file, page, RKV_PAGE_BYTES, offset);
    rkv_require(fsync(file) == 0, "fsync");

    for (uint64_t i = 0; i < ops; i++) {
        memcpy(page, &i, sizeof i);
        uint64_t start_ns = rkv_now_ns();
        write_at(file, page, bytes, i * bytes);
        rkv_require(fdatasync(file) == 0, "fdatasync");
        rkv_histogram_add(&latency, rkv_now_ns() - start_ns);
    }
    rkv_baseline_report(&latency, latency.sum_ns);
    rkv_require(close(file) == 0 && unlink(argv[1]) == 0, "remove the file");
    free(page);
    return 0;
}
