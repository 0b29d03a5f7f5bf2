# ./dev test [SUITE...] [-k WORD]

suites=() word=''
while (($#)); do
    case $1 in
    native | asan | tsan | rdma | asan_rdma | rdma_siw | rdma_6.12 | arm64 | backends | kubernetes) suites+=("$1") ;;
    -k) word=${2:?-k needs a word} && shift ;;
    *) die "there is no suite '$1'; they are native, asan, tsan, rdma, asan_rdma, rdma_siw, rdma_6.12, arm64, backends and kubernetes" ;;
    esac
    shift
done
((${#suites[@]})) || suites=(native rdma)

if [[ ${suites[*]} != arm64 ]]; then
    need "${build_packages[@]}" "${test_packages[@]}"
    need_promtool
fi
for suite in "${suites[@]}"; do
    case $suite in
    native)
        need python3-torch
        # Debian has no Helm. Without it, the tests of the chart are left out.
        if command -v micromamba >/dev/null; then need_helm; fi
        ;;
    kubernetes) need_etcd && need_helm && need_conda kubernetes-1.34.3 kubernetes-{server,client}=1.34.3 ;;
    rdma | asan_rdma) need_lab ;;
    rdma_siw) need_lab 6.1 siw ;;
    rdma_6.12) need_lab 6.12 ;;
    arm64) need_arm64 ;;
    esac
done
if [[ ${suites[*]} =~ native|san|rdma ]]; then
    need_etcd
    need_redis
    need_redis_exporter
    need_redis_clients
    need_redis_libraries
    need_go
    build_checker >/dev/null
fi
hosts=$cache/python-backends
if [[ ${suites[*]} == *backends* ]]; then
    need_pypi "$hosts" "$root/tests/system/python/backends/requirements.txt"
    need_model "$hosts/bin/python"
    need_feast
    need_etcd
fi

reports=$root/build/reports
rm -rf "$reports"
mkdir -p "$reports"

# in_the_lab BUILD REPORT KIND [LAB_OPTION...]
in_the_lab() {
    tests/support/lab/vm --pair --timeout 3600 "${@:4}" \
        tests/support/dev/suite "$1" "$reports/$2" "$3" "$word"
}

# on_a_device BUILD SUITE. Tests that change devices or need a second machine always use the lab.
on_a_device() {
    local address status=0
    if address=$(rdma_address); then
        RKV_TEST_ADDR=$address tests/support/dev/suite "$1" "$reports/$2-host" rdma "$word" || status=1
        in_the_lab "$1" "$2-lab" lab || status=1
    else
        in_the_lab "$1" "$2" rdma+lab || status=1
    fi
    return "$status"
}

# under_qemu_user BUILD: the cmocka programs of tests/unit/ that need no device.
under_qemu_user() {
    local if_none=error
    [[ ! $word ]] || if_none=ignore
    ctest --test-dir "$1" -L '^unit$' -L '^native$' -R "${word:-.}" -j "${RKV_JOBS:-$(nproc)}" \
        --no-tests="$if_none" --output-on-failure --output-junit "$reports/arm64-ctest.xml"
}

# The Python back ends, inside their real hosts. The tests of arrays and tensors run again, since
# NumPy and PyTorch are far newer there than Debian's.
backends() {
    local feast=tests/system/python/backends/feast_store statuses
    local -x PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 TORCH_EXTENSIONS_DIR=$hosts/extensions
    build release kvserver kvctl rdmakv_python || return
    "$hosts/bin/python" -m pytest tests/system/python/{backends,test_python_{arrays,tensors,typed}.py} \
        --ignore "$feast" -q -k "$word" --junitxml "$reports/backends-pytest.xml"
    statuses=$?
    "$RKV_FEAST_PYTHON" -m pytest "$feast" -q -k "$word" --junitxml "$reports/backends-feast.xml"
    statuses+=$?
    # 5 means that -k chose no test, which may be so in one of the two.
    [[ $statuses == @(00|05|50) ]]
}

# run SUITE COMMAND...: its output is shown only if it fails.
run() {
    local began=$SECONDS
    if "${@:2}" >"$reports/$1.log" 2>&1; then
        touch "$reports/$1.ok"
        say "$1: passed in $((SECONDS - began)) s"
    else
        cat "$reports/$1.log"
        say "$1: FAILED after $((SECONDS - began)) s"
    fi
}

# One at a time: a compiler or an emulator beside them would starve the leases of cluster tests.
built=()
for suite in "${suites[@]}"; do
    targets=()
    case $suite in
    backends) continue ;;
    native | rdma* | kubernetes) flavour=release ;;
    arm64)
        flavour=arm64 targets=({common,client,server}/CMakeLists.txt tests/unit/*/CMakeLists.txt)
        targets=("${targets[@]/%CMakeLists.txt/all}")
        ;;
    *) flavour=${suite%_rdma} ;;
    esac
    folder=$(folder_of "$flavour")
    if [[ " ${built[*]} " != *" $flavour "* ]]; then
        say "building $flavour, in ${folder#"$root"/}/"
        build "$flavour" "${targets[@]}"
        built+=("$flavour")
    fi
    say "$suite: running; its log is ${reports#"$root"/}/$suite.log"
    case $suite in
    rdma_siw) run "$suite" in_the_lab "$folder" "$suite" rdma+lab --device siw ;;
    rdma_6.12) run "$suite" in_the_lab "$folder" "$suite" rdma+lab --kernel 6.12 ;;
    arm64) run "$suite" under_qemu_user "$folder" ;;
    kubernetes)
        run "$suite" env RKV_KUBERNETES=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest \
            tests/system/deploy -q -m 'not rdma and not lab' -k "$word" --junitxml "$reports/$suite-pytest.xml"
        ;;
    *rdma) run "$suite" on_a_device "$folder" "$suite" ;;
    *) run "$suite" tests/support/dev/suite "$folder" "$reports/$suite" native "$word" ;;
    esac
done
if [[ ${suites[*]} == *backends* ]]; then
    say "backends: running; its log is ${reports#"$root"/}/backends.log"
    run backends backends
fi
"$python" tests/support/dev/tally.py "$reports"
