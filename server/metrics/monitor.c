#include "server/metrics/monitor.h"

#include <microhttpd.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/metrics/exposition.h"
#include "server/metrics/http.h"

struct rkv_monitor {
    struct rkv_http *http;
    pthread_mutex_t mutex;
    const char *phase; /* NULL while serving */
    struct rkv_service *service;
};

static enum rkv_status check_ready(const struct rkv_monitor *monitor, struct rkv_error *why)
{
    return monitor->service ? rkv_service_check_ready(monitor->service, why)
                            : rkv_fail(why, RKV_UNAVAILABLE, "%s", monitor->phase);
}

/* The cause may quote etcd or another server. */
static unsigned answer_probe(FILE *body, bool passes, const char *text)
{
    char safe[RKV_ESCAPE_GROWTH * RKV_ERROR_BYTES];
    rkv_escape(safe, sizeof safe, (struct rkv_bytes){text, strlen(text)});
    (void)fprintf(body, "%s\n", safe);
    return passes ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
}

static unsigned answer(void *context, const char *path, FILE *body, const char **type)
{
    struct rkv_monitor *monitor = context;
    unsigned status = MHD_HTTP_OK;
    struct rkv_error why;
    rkv_lock(&monitor->mutex);
    /* The stream keeps its failures, for whoever closes it. */
    if (strcmp(path, "/metrics") == 0) {
        *type = "text/plain; version=0.0.4; charset=utf-8";
        rkv_expose(monitor->service, check_ready(monitor, &why) == RKV_OK, body);
    } else if (strcmp(path, "/healthz") == 0) {
        bool alive = !monitor->service || rkv_service_check_alive(monitor->service, &why) == RKV_OK;
        status = answer_probe(body, alive, alive ? "ok" : why.text);
    } else if (strcmp(path, "/readyz") == 0) {
        bool ready = check_ready(monitor, &why) == RKV_OK;
        status = answer_probe(body, ready, ready ? "ready" : why.text);
    } else if (strcmp(path, "/primary") == 0 || strcmp(path, "/replica") == 0) {
        bool ready = check_ready(monitor, &why) == RKV_OK;
        const char *text = ready ? rkv_service_role(monitor->service) : why.text;
        status = answer_probe(body, ready && strcmp(text, path + 1) == 0, text);
    } else {
        status = MHD_HTTP_NOT_FOUND;
        (void)fputs("there are /metrics, /healthz, /readyz, /primary and /replica\n", body);
    }
    rkv_unlock(&monitor->mutex);
    return status;
}

enum rkv_status rkv_monitor_open(const struct rkv_config *config,
                                 const struct rkv_addresses *addresses,
                                 const struct rkv_image *image, struct rkv_service *service,
                                 struct rkv_monitor **monitor, struct rkv_error *error)
{
    struct rkv_monitor *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the metrics port");
    *made = (struct rkv_monitor){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .phase = service ? NULL : "starting",
                                 .service = service};
    struct rkv_http_options options = {.config = config,
                                       .addresses = addresses,
                                       .image = image,
                                       .port = (uint16_t)config->metrics_port,
                                       .request_ms = config->stall_timeout_ms,
                                       .answer = answer,
                                       .context = made};
    enum rkv_status status = rkv_http_start(&options, &made->http, error);
    if (status == RKV_OK)
        *monitor = made;
    else
        free(made);
    return status;
}

static void enter(struct rkv_monitor *monitor, const char *phase, struct rkv_service *service)
{
    if (!monitor)
        return;
    rkv_lock(&monitor->mutex);
    monitor->phase = phase;
    monitor->service = service;
    rkv_unlock(&monitor->mutex);
}

void rkv_monitor_serving(struct rkv_monitor *monitor, struct rkv_service *service)
{
    enter(monitor, NULL, service);
}

void rkv_monitor_stopping(struct rkv_monitor *monitor)
{
    enter(monitor, "stopping", NULL);
}

void rkv_monitor_save(struct rkv_monitor *monitor, struct rkv_image *image)
{
    if (monitor)
        rkv_http_save(monitor->http, image);
}

void rkv_monitor_close(struct rkv_monitor *monitor)
{
    if (monitor)
        rkv_http_stop(monitor->http);
    free(monitor);
}
