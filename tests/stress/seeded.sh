# The native cmocka tests that read $RKV_SEED, over and over with fresh seeds.

build release
if [[ $quick ]]; then
    RKV_ROUNDS=${RKV_ROUNDS:-1} "$python" tests/stress/reseed.py build 0
else
    RKV_ROUNDS=${RKV_ROUNDS:-5} "$python" tests/stress/reseed.py build 300
fi
