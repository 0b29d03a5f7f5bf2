/* The strict layer stands between a program and libibverbs on a soft device, and ends the program
 * when it does what an adapter would not forgive. docs/internals/testing.md lists the rules.
 *
 * This file has what every part needs: the real library, the lock and the way to fail. */
#ifndef RKV_TESTS_STRICT_LAYER_H
#define RKV_TESTS_STRICT_LAYER_H

#include <infiniband/verbs.h>

/* Marks a function that takes the place of the library's. */
#define STRICT_EXPORT __attribute__((visibility("default")))

struct strict_verbs {
    __typeof__(ibv_open_device) *open_device;
    __typeof__(ibv_close_device) *close_device;
    __typeof__(ibv_query_device) *query_device;
    __typeof__(ibv_query_gid) *query_gid;
    __typeof__(ibv_reg_mr_iova2) *reg_mr_iova2;
    __typeof__(ibv_dereg_mr) *dereg_mr;
    __typeof__(ibv_create_cq) *create_cq;
    __typeof__(ibv_destroy_cq) *destroy_cq;
    __typeof__(ibv_create_srq) *create_srq;
    __typeof__(ibv_destroy_srq) *destroy_srq;
    __typeof__(ibv_create_qp) *create_qp;
    __typeof__(ibv_modify_qp) *modify_qp;
    __typeof__(ibv_query_qp) *query_qp;
    __typeof__(ibv_destroy_qp) *destroy_qp;
};

/* The real functions. Nothing of the layer runs before a program's first verbs call. */
const struct strict_verbs *strict_real(void);

/* One lock guards all of the layer's records. It is not held while a send is posted. */
void strict_lock(void);
void strict_unlock(void);

/* Writes one line to standard error, and aborts. */
_Noreturn void strict_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Ends the process unless a call of the C library that returns an error number succeeded. */
void strict_must(int code, const char *action);

/* Zeroed memory; never NULL. */
void *strict_allocate(size_t bytes) __attribute__((returns_nonnull));

#endif
