# The cluster's decisions under simulated faults, and then each mutant that lacks one safety check.

build release cluster_simulator cluster_mutants
seed=${RKV_SEED:-$SRANDOM} faults=1000000
[[ ! $quick ]] || faults=20000
say "RKV_SEED=$seed"
build/tests/cluster_simulator --seed "$seed" --faults "${RKV_FAULTS:-$faults}"

# Always from the first seed, so that the outcome does not depend on luck. 3 is a failed check.
mapfile -t checks < <(grep -rhoP '/\* check: \K[a-z ]+(?= \*/)' \
    server/cluster server/replication server/engine/authority.c | sort)
for check in "${checks[@]}"; do
    status=0
    said=$("build/tests/cluster_mutant_${check// /_}" --faults 300000) || status=$?
    ((status == 3)) || die "the simulator misses the removal of the check '$check' (status $status)"
    say "without '$check':${said#*FAIL }"
done
say "all ${#checks[@]} mutants were caught"
