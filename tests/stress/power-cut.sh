# Cuts the power of a lab guest under load, again and again, on a disk image that is kept.

need_go
need_lab
build release kvserver kvctl call_relay
build_checker

cuts=${RKV_CUTS:-50}
[[ ! $quick ]] || cuts=2
seed=${RKV_SEED:-$SRANDOM}
folder=$root/build/torture/power-cut
say "RKV_SEED=$seed; after a failure, the disk image and the history stay in $folder"
rm -rf "$folder"
mkdir -p "$folder"
"$python" tests/stress/cut_power.py "$folder" "$cuts" "$seed" "$checker"
rm -rf "$folder"
