/* Deleting the keys that begin with a prefix. */
#include <inttypes.h>

#include "client/tools/kvctl/command.h"
#include "client/tools/shared/progress.h"

#define PROGRESS_MS 100

enum rkv_status rkv_ctl_del_prefix(struct rkv_ctl *ctl)
{
    bool waits = !ctl->options[RKV_CTL_NO_WAIT].given;
    struct rkv_deletion deletion = RKV_DELETION_INIT;
    deletion.prefix = rkv_word_bytes(ctl->operands[0]);
    enum rkv_status status;
    while ((status = rkv_delete_prefix(ctl->client, &deletion, waits ? PROGRESS_MS : 0)) ==
           RKV_BUSY) {
        if (!waits)
            return RKV_OK;
        rkv_progress("deleted %" PRIu64, deletion.deleted);
    }
    rkv_progress_clear();
    if (status == RKV_OK && waits)
        rkv_ctl_text_result(ctl, rkv_number_text(deletion.deleted).text);
    if (status == RKV_OK || !deletion.deleted)
        return rkv_ctl_check(ctl, status);
    return rkv_fail(&ctl->error, status, "keys may remain, after %" PRIu64 " were deleted: %s",
                    deletion.deleted, rkv_last_error());
}
