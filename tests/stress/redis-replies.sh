# Long random sequences of commands, whose replies must be those of a real Redis.

need_redis
build release kvserver

seconds=600 rounds=3000
[[ ! $quick ]] || seconds=0 rounds=400

runs=0 end=$((SECONDS + seconds))
while ((runs == 0 || SECONDS < end)); do
    seed=$SRANDOM
    RKV_BUILD=$root/build RKV_SEED=$seed RKV_ROUNDS=$rounds "$python" -m pytest -q --durations=0 \
        --durations-min=600 tests/system/redis/test_against_redis.py ||
        die "it fails with: RKV_SEED=$seed RKV_ROUNDS=$rounds ./dev test native -k replies_match"
    runs=$((runs + 1))
done
echo "$runs fresh seeds agree with Redis"
