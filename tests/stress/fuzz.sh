# Each libFuzzer target of tests/stress/fuzz/, under ASan and UBSan. Their corpora grow from run to run.

need "${fuzz_packages[@]}"
build fuzz tests/stress/fuzz/all

seconds=600
[[ ! $quick ]] || seconds=10
for source in tests/stress/fuzz/*_fuzz.c; do
    name=$(basename "$source" .c)
    folder=$(folder_of fuzz)/fuzzing/$name
    mkdir -p "$folder/corpus"
    PYTHONPATH=tests/support "$python" tests/stress/fuzz/write_seeds.py "$folder/corpus"
    if ! tests/support/dev/unrandomised "$(folder_of fuzz)/tests/$name" -max_total_time="$seconds" \
        -max_len=200000 -timeout=60 -artifact_prefix="$folder/" "$folder/corpus" \
        >"$folder/log" 2>&1; then
        tail -n 60 "$folder/log" | cut -c 1-300
        die "$name found a fault; its input and log are in $folder"
    fi
    echo "$name: $(grep DONE "$folder/log")"
done
