#include "client/tools/kvctl/import/address.h"

#include <stdlib.h>
#include <strings.h>

#include "common/auth/secret.h"
#include "common/base/util.h"

#define DEFAULT_PORT 6379
#define DEFAULT_TIMEOUT_MS 10000

static enum rkv_status refuse(struct rkv_error *error, const char *what)
{
    return rkv_fail(error, RKV_INVALID,
                    "the source's address %s; write redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or "
                    "rediss:// for TLS",
                    what);
}

/* Undoes %HH. False if the text does not fit, or would hold a zero byte. */
static bool decode(const char *from, const char *end, char *to, size_t capacity)
{
    size_t size = 0;
    for (; from < end && size + 1 < capacity; size++) {
        bool escaped = *from == '%' && end - from > 2 && rkv_hex_digit(from[1]) >= 0 &&
                       rkv_hex_digit(from[2]) >= 0;
        to[size] = (char)(escaped ? 16 * rkv_hex_digit(from[1]) + rkv_hex_digit(from[2]) : *from);
        from += escaped ? 3 : 1;
    }
    to[size] = '\0';
    return from == end && strlen(to) == size;
}

/* With no colon it is all the password, as for redis-cli. */
static bool take_login(char *start, char *end, struct rkv_redis_address *address)
{
    char *colon = memchr(start, ':', (size_t)(end - start));
    bool valid =
        decode(start, colon ? colon : start, address->user, sizeof address->user) &&
        decode(colon ? colon + 1 : start, end, address->password, sizeof address->password);
    memset(start, '*', (size_t)(end - start));
    return valid;
}

static enum rkv_status take_place(const char *text, struct rkv_redis_address *address,
                                  struct rkv_error *error)
{
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    const char *rest = host + strcspn(host, bracketed ? "]" : ":/?");
    if (rest == host || (bracketed && !*rest) ||
        !decode(host, rest, address->endpoint.host, sizeof address->endpoint.host))
        return refuse(error, "has no valid host");
    rest += bracketed;

    uint64_t port = DEFAULT_PORT;
    if (*rest == ':') {
        char digits[8];
        const char *end = rest + strcspn(rest, "/?");
        if (!decode(rest + 1, end, digits, sizeof digits) || !rkv_parse_count(digits, &port) ||
            !port || port > UINT16_MAX)
            return refuse(error, "has no valid port");
        rest = end;
    }
    address->endpoint.port = (uint16_t)port;
    if (!*rest || strcmp(rest, "/") == 0)
        return RKV_OK;
    address->has_database = true;
    if (*rest != '/' || !rkv_parse_count(rest + 1, &address->database) ||
        address->database > INT32_MAX)
        return refuse(error, "may end only in the number of a database");
    return RKV_OK;
}

static enum rkv_status take_scheme(struct rkv_bytes scheme, struct rkv_redis_address *address,
                                   struct rkv_error *error)
{
    static const char *const names[] = {"redis", "rediss", "valkey", "valkeys"};
    for (size_t i = 0; i < RKV_COUNT(names); i++) {
        if (scheme.size == strlen(names[i]) &&
            strncasecmp(scheme.data, names[i], scheme.size) == 0) {
            address->tls = i % 2;
            return RKV_OK;
        }
    }
    return refuse(error, "has an unknown scheme (rdmakv's own address goes after -s)");
}

static enum rkv_status take_password(struct rkv_ctl *ctl, struct rkv_redis_address *address)
{
    const struct rkv_option_value *file = &ctl->options[RKV_CTL_SOURCE_PASSWORD_FILE];
    const char *variable = getenv("REDISCLI_AUTH");
    if (file->given && *address->password)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "the address has a password, and --source-password-file gives another; "
                        "for a user alone, write redis://USER:@HOST");
    if (file->given)
        return rkv_password_read(file->word.text, address->password, sizeof address->password,
                                 &ctl->error);
    if (*address->password || !variable)
        return RKV_OK;
    if (strlen(variable) >= sizeof address->password)
        return rkv_fail(&ctl->error, RKV_INVALID, "$REDISCLI_AUTH is too long");
    (void)rkv_format(address->password, sizeof address->password, "%s", variable);
    return RKV_OK;
}

static const char *text_of(const struct rkv_ctl *ctl, enum rkv_ctl_option option, bool *any)
{
    *any |= ctl->options[option].given;
    return ctl->options[option].given ? ctl->options[option].word.text : "";
}

static enum rkv_status take_tls_files(struct rkv_ctl *ctl, struct rkv_redis_address *address)
{
    bool any = false;
    address->tls_files.ca_file = text_of(ctl, RKV_CTL_SOURCE_CA_FILE, &any);
    address->tls_files.cert_file = text_of(ctl, RKV_CTL_SOURCE_CERT_FILE, &any);
    address->tls_files.key_file = text_of(ctl, RKV_CTL_SOURCE_KEY_FILE, &any);
    address->tls_files.server_name = text_of(ctl, RKV_CTL_SOURCE_SERVER_NAME, &any);
    if (any && !address->tls)
        return rkv_fail(&ctl->error, RKV_INVALID,
                        "the --source-tls options need an address that begins with rediss://");
    return RKV_OK;
}

enum rkv_status rkv_redis_address_parse(struct rkv_ctl *ctl, struct rkv_redis_address *address)
{
    *address = (struct rkv_redis_address){
        .timeout_ms = ctl->connection.timeout_ms ? ctl->connection.timeout_ms : DEFAULT_TIMEOUT_MS};
    char *url = ctl->operands[0].text, *mark = strstr(url, "://");
    RKV_ASSERT(mark);
    if (strstr(mark, "password="))
        return refuse(&ctl->error, "cannot have its password as a parameter");
    /* The last, since people paste passwords with an @ or a / in them as they are. */
    char *at = strrchr(mark, '@');
    if (at && !take_login(mark + 3, at, address))
        return refuse(&ctl->error, "has a user or a password that is too long, or holds %00");
    enum rkv_status status =
        take_scheme((struct rkv_bytes){url, (size_t)(mark - url)}, address, &ctl->error);
    if (status == RKV_OK)
        status = take_place(at ? at + 1 : mark + 3, address, &ctl->error);
    if (status == RKV_OK)
        status = take_password(ctl, address);
    return status == RKV_OK ? take_tls_files(ctl, address) : status;
}
