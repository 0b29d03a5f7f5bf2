# An import of a million mixed keys under writes, which must end equal to its source. Then the other
# tests of a live import against Valkey, whose hash fields can have TTLs.

[[ ! $quick ]] || return 0 # ./dev test has them, with fewer keys and Debian's Redis
need_redis
need_valkey
build release kvserver kvctl

export RKV_BUILD=$root/build RKV_SEED=${RKV_SEED:-$SRANDOM} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
say "RKV_SEED=$RKV_SEED"
pytest=("$python" -m pytest -q -x tests/system/redis/moving_in/test_import_live.py)
RKV_IMPORT_KEYS=1000000 "${pytest[@]}" -s -k under_writes

if [[ ${RKV_VALKEY:-} ]]; then
    RKV_SOURCE_SERVER=$RKV_VALKEY RKV_CAMPAIGN=1 "${pytest[@]}"
else
    say "left out: the tests against Valkey, which need micromamba or \$RKV_VALKEY"
fi
