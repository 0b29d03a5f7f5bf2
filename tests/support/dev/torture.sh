# ./dev torture [--quick] [NAME...]
#
# A campaign is a file tests/stress/NAME.sh. It is sourced with the helpers of common.sh at hand
# and $quick either empty or "--quick", and it fails when any of its commands does.

quick='' names=()
for argument; do
    case $argument in
    --quick) quick=--quick ;;
    *) names+=("$argument") ;;
    esac
done
mapfile -t known < <(basename -s .sh tests/stress/*.sh)
for name in "${names[@]}"; do
    [[ -f tests/stress/$name.sh ]] || die "there is no campaign '$name'; they are: ${known[*]}"
done
((${#names[@]})) || names=("${known[@]}")

if ((${#names[@]} == 1)); then
    say "torture ${names[0]}: running"
    need "${build_packages[@]}" "${test_packages[@]}"
    # shellcheck source=/dev/null
    source "tests/stress/${names[0]}.sh"
    say "torture ${names[0]}: passed in $SECONDS s"
    exit
fi

# Each gets a process of its own, since bash ignores `set -e` in code whose status is tested.
failed=()
for name in "${names[@]}"; do
    "$root/dev" torture ${quick:+"$quick"} "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || die "torture FAILED: ${failed[*]}"
say "torture: all ${#names[@]} campaigns passed in $SECONDS s"
