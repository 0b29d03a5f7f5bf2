/* Keeps the library's descriptors off 0, 1 and 2. */
#ifndef RKV_CLIENT_DESCRIPTORS_H
#define RKV_CLIENT_DESCRIPTORS_H

#include <fcntl.h>
#include <unistd.h>

/* Call it before opening any. In a program that has closed a standard stream, a socket would take
 * that number, and receive what the program prints. This fills it for good with a descriptor that,
 * like a closed one, fails every read and write, and is not there after exec(). Moving each new
 * descriptor instead would miss those that the RDMA libraries open.
 *
 * If descriptors have run out, the caller's own attempt says so. */
static inline void rkv_fill_closed_streams(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        int filler = fcntl(stream, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (filler > STDERR_FILENO)
            close(filler); /* Another thread came first. */
    }
}

#endif
