# The native cmocka tests that take a seed from $RKV_SEED, over and over with fresh seeds.
# $RKV_ROUNDS, if set, lengthens each run of those that honour it.

build release

seconds=300 # for each test
[[ ! $quick ]] || seconds=0

found=0
for name in $(ctest --test-dir build -N -L '^native$' | awk '$1 == "Test" && $2 ~ /^#/ {print $3}'); do
    # A test that must fail, such as a mutant's, is sure to do so only with its own seed.
    [[ $name != *mutant* ]] || continue
    grep -qs RKV_SEED "build/tests/$name" || continue
    found=$((found + 1)) runs=0 end=$((SECONDS + seconds))
    while ((runs == 0 || SECONDS < end)); do
        seed=$SRANDOM
        if ! log=$(cd build/tests && RKV_SEED=$seed timeout 3600 "./$name" 2>&1); then
            tail -n 40 <<<"$log"
            die "it fails with: RKV_SEED=$seed ${RKV_ROUNDS:+RKV_ROUNDS=$RKV_ROUNDS }build/tests/$name"
        fi
        runs=$((runs + 1))
    done
    echo "$name: passed with $runs fresh seeds"
done
((found)) || die "no test reads RKV_SEED"
