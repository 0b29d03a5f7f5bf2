#!/bin/bash
# interface.sh HEADER LIBRARY: the library exports just what the header declares, under its one
# soname, and the header is clean C99 and C++11.
set -euo pipefail
header=$1
library=$2

declared=$(cc -E -P "$header" | grep -oE '\brkv_\w+\(' | tr -d '(' | sort)
exported=$(nm -D --defined-only "$library" | awk '$2 != "A" {sub(/@.*/, "", $3); print $3}' | sort)
grep -qx rkv_get <<<"$declared"
diff <(echo "$declared") <(echo "$exported")

dynamic=$(readelf -d "$library")
grep -qE 'SONAME.*\[librdmakv\.so\.0\]' <<<"$dynamic"

program='
int main(void)
{
    struct rkv_options options = RKV_OPTIONS_INIT;
    struct rkv_op op = RKV_OP_INIT;
    struct rkv_scan_options scan = RKV_SCAN_OPTIONS_INIT;
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    struct rkv_watcher_options watch = RKV_WATCHER_OPTIONS_INIT;
    struct rkv_deletion deletion = RKV_DELETION_INIT;
    return deletion.size + options.size + op.size + scan.size + stats.size + watch.size == 0;
}'
flags=(-Wall -Wextra -Wpedantic -Wshadow -Werror -fsyntax-only -include "$header")
cc -std=c99 "${flags[@]}" -xc - <<<"$program"
c++ -std=c++11 "${flags[@]}" -xc++ - <<<"$program"

# In C++, a function hides a type of the same name.
types=$(grep -oE '\b(struct|enum) rkv_\w+' "$header" | sort -u | sed -E 's/.* (.*)/\1 *a_\1;/')
c++ -std=c++11 "${flags[@]}" -xc++ - <<<"$types"
