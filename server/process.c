#include "server/process.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "server/auth/authenticator.h"
#include "server/cache/huge_pages.h"
#include "server/config/resolve.h"
#include "server/runtime/notify.h"
#include "server/runtime/report.h"
#include "server/server.h"
#include "server/takeover/fd_store.h"
#include "server/takeover/predecessor.h"
#include "server/takeover/successor.h"

struct process {
    struct rkv_config *config;
    struct rkv_server *server;
    struct rkv_predecessor predecessor; /* itself, to whoever comes next */
    int signals;
};

/* The old server's clients need not wait for what can be found wrong without its help. */
static enum rkv_status check_ahead(struct rkv_config *config, struct rkv_error *error)
{
    struct rkv_addresses addresses;
    struct rkv_authenticator *authenticator = NULL;
    enum rkv_status status = rkv_config_addresses(config, &addresses, error);
    if (status == RKV_OK)
        status = rkv_authenticator_open(config->secret_file, config->read_only_secret_file,
                                        &authenticator, error);
    rkv_authenticator_close(authenticator);
    return status;
}

/* Before any thread starts that could take them. */
static enum rkv_status catch_signals(struct process *self, struct rkv_error *error)
{
    sigset_t awaited;
    RKV_ASSERT(!sigemptyset(&awaited) && !sigaddset(&awaited, SIGTERM) &&
               !sigaddset(&awaited, SIGINT) && !sigaddset(&awaited, SIGHUP));
    RKV_ASSERT(pthread_sigmask(SIG_BLOCK, &awaited, NULL) == 0);
    self->signals = signalfd(-1, &awaited, SFD_CLOEXEC | SFD_NONBLOCK);
    return self->signals < 0 ? rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "wait for signals")
                             : RKV_OK;
}

static enum rkv_status start(struct process *self, bool takes_over, struct rkv_error *error)
{
    struct rkv_config *config = self->config;
    struct rkv_control *control = NULL;
    struct rkv_image *image = NULL;
    enum rkv_status status = rkv_config_resolve_socket(config, error);
    if (status == RKV_OK && takes_over)
        status = check_ahead(config, error);
    if (status == RKV_OK && takes_over)
        status = rkv_successor_begin(config, &control, &image, error);
    if (status == RKV_OK)
        status = catch_signals(self, error);
    if (status == RKV_OK && !control)
        image = rkv_fd_store_get(config);
    if (status == RKV_OK)
        status = rkv_server_start(config, image, control, &self->server, error);
    if (status == RKV_OK) {
        rkv_predecessor_listen(&self->predecessor, config);
        rkv_fd_store_clear();
    }
    rkv_successor_end(control, status == RKV_OK ? NULL : error);
    rkv_image_close(image);
    return status;
}

/* Sets *succeeded if another process serves now. */
static enum rkv_status answer_successor(struct process *self, bool *succeeded,
                                        struct rkv_error *error)
{
    struct rkv_image *image = rkv_predecessor_accept(&self->predecessor);
    if (!image)
        return RKV_OK;
    /* Whoever serves next recovers the log. */
    if (rkv_server_suspend(self->server, image, true, error) != RKV_OK)
        rkv_report(RKV_ERROR, "%s", error->text);
    *succeeded = rkv_predecessor_hand_over(&self->predecessor, image);
    enum rkv_status status = *succeeded ? RKV_OK : rkv_server_resume(self->server, image, error);
    rkv_image_close(image);
    if (status == RKV_OK && !*succeeded)
        rkv_report(RKV_INFO, "serving again");
    return status;
}

/* Returns a signal's number, or 0 if a successor calls. */
static uint32_t await_event(const struct process *self)
{
    for (;;) {
        struct pollfd watched[] = {{self->signals, POLLIN, 0},
                                   {self->predecessor.listener, POLLIN, 0}};
        struct signalfd_siginfo caught;
        if (poll(watched, RKV_COUNT(watched), -1) < 0)
            rkv_nap();
        if (read(self->signals, &caught, sizeof caught) == sizeof caught)
            return caught.ssi_signo;
        if (watched[1].revents)
            return 0;
    }
}

/* No one can tell a restart from a stop. After a stop, the service manager empties its store. */
static enum rkv_status leave_for_restart(struct process *self, struct rkv_error *error)
{
    struct rkv_image *image = rkv_fd_store_begin(self->config);
    if (!image)
        return RKV_OK;
    enum rkv_status status = rkv_server_suspend(self->server, image, false, error);
    rkv_fd_store_put(image);
    rkv_image_close(image);
    return status;
}

static enum rkv_status serve(struct process *self, struct rkv_error *error)
{
    if (self->config->huge_pages == RKV_HUGE_PAGES_TRANSPARENT)
        rkv_huge_pages_report_locked(self->config->memory);
    rkv_report(RKV_INFO, "ready");
    rkv_notify("READY=1");
    enum rkv_status status = RKV_OK;
    bool succeeded = false;
    uint32_t number = 0;
    while (status == RKV_OK && !succeeded && (!number || number == SIGHUP)) {
        number = await_event(self);
        if (number == SIGHUP)
            rkv_server_reload(self->server);
        else if (!number)
            status = answer_successor(self, &succeeded, error);
    }
    rkv_predecessor_close(&self->predecessor, succeeded);
    if (number) {
        rkv_report(RKV_INFO, "stopping on %s", number == SIGTERM ? "SIGTERM" : "SIGINT");
        rkv_notify("STOPPING=1");
        status = leave_for_restart(self, error);
    }
    enum rkv_status stopped = rkv_server_stop(self->server, status == RKV_OK ? error : NULL);
    if (status == RKV_OK && stopped == RKV_OK)
        rkv_report(RKV_INFO, "stopped");
    return status == RKV_OK ? stopped : status;
}

enum rkv_status rkv_process_serve(struct rkv_config *config, bool takes_over,
                                  struct rkv_error *error)
{
    struct process self = {.config = config, .signals = -1};
    enum rkv_status status = start(&self, takes_over, error);
    if (status == RKV_OK)
        status = serve(&self, error);
    if (self.signals >= 0)
        close(self.signals);
    return status;
}
