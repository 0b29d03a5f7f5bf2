# What the commands of ./dev share. They are sourced, with $root set to the checkout.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rdmakv
# Debian's own, which sees Debian's pytest whatever else is on the PATH.
python=/usr/bin/python3
PATH=$PATH:/usr/sbin:/sbin

say() {
    printf 'dev: %s\n' "$*" >&2
}

die() {
    say "$@"
    exit 1
}

# usage SCRIPT: prints the comment that opens it.
usage() {
    sed -n '2,/^[^#]/s/^# \?//p' "$1"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "there is no sudo here; run this as root first: $*"
    fi
}

is_installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]
}

update_package_lists() {
    as_root apt-get -qq update >&2 || say "apt-get update failed; trying the lists at hand"
}

# need PACKAGE...: installs those that are missing.
need() {
    if ! command -v apt-get >/dev/null; then
        say "this is not Debian, so nothing is installed; it needs the likes of: $*"
        return
    fi
    local package missing=() log
    for package; do
        is_installed "$package" || [[ " ${missing[*]} " == *" $package "* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing with apt-get: ${missing[*]}"
    update_package_lists
    log=$(as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends "${missing[@]}" 2>&1 </dev/null) ||
        die "apt-get failed:"$'\n'"$log"
}

need_go() {
    command -v go >/dev/null || need golang-go ca-certificates
}

# need_without_service PACKAGE SERVICE: Debian starts the service when it installs the package, and
# the tests and benchmarks run their own.
need_without_service() {
    ! is_installed "$1" || return 0
    need "$1"
    is_installed "$1" || return 0
    say "turning off the $2 service that came with the package"
    as_root invoke-rc.d "$2" stop >/dev/null 2>&1 || say "it had not started"
    as_root update-rc.d "$2" disable >/dev/null 2>&1 || say "could not disable it at boot"
}

need_redis() {
    need_without_service redis-server redis-server
}

need_etcd() {
    command -v etcd >/dev/null || need_without_service etcd-server etcd
    command -v etcdctl >/dev/null || need etcd-client
}

need_redis_exporter() {
    need_without_service prometheus-redis-exporter prometheus-redis-exporter
}

# Installs redis-py and ioredis into the cache, and exports $RKV_REDIS_CLIENTS.
need_redis_clients() {
    # Later releases of ioredis ask for a newer Node than Debian 12 has.
    local redis_py=8.2.1 ioredis=5.8.2 log
    command -v npm >/dev/null || need nodejs npm
    export RKV_REDIS_CLIENTS=$cache/redis-clients-$redis_py-$ioredis
    [[ ! -e $RKV_REDIS_CLIENTS/installed ]] || return 0
    need python3-venv ca-certificates
    say "installing redis-py $redis_py and ioredis $ioredis, into $RKV_REDIS_CLIENTS"
    log=$({ "$python" -m venv "$RKV_REDIS_CLIENTS" &&
        "$RKV_REDIS_CLIENTS/bin/pip" install "redis==$redis_py" &&
        npm install --prefix "$RKV_REDIS_CLIENTS" --ignore-scripts --no-audit "ioredis@$ioredis"; } 2>&1) ||
        die "that failed:"$'\n'"$log"
    touch "$RKV_REDIS_CLIENTS/installed"
}

# After that, the libraries that are built on redis-py.
need_redis_libraries() {
    need_pypi "$RKV_REDIS_CLIENTS/libraries" "$root/tests/system/redis/clients/requirements.txt"
}

# need_from_conda VARIABLE NAME PROGRAM VERSION: exports the path of conda-forge's PROGRAM, unless
# VARIABLE is set already or there is no micromamba to install it with.
need_from_conda() {
    local folder=$cache/${2,,}-$4
    [[ -z ${!1:-} ]] || return 0
    if [[ ! -x $folder/bin/$3 ]] && command -v micromamba >/dev/null; then
        say "installing conda-forge's $2, into $folder"
        micromamba create -y -q -p "$folder" -c conda-forge "$3=$4" >&2 ||
            say "that failed, so the rows that compare with it will too"
    fi
    [[ ! -x $folder/bin/$3 ]] || export "$1=$folder/bin/$3"
}

need_valkey() {
    need_from_conda RKV_VALKEY Valkey valkey-server 9.1.0
}

need_kvrocks() {
    need_from_conda RKV_KVROCKS Kvrocks kvrocks 2.14.0
}

# need_conda FOLDER PACKAGE...: puts the programs of conda-forge's packages on the PATH.
need_conda() {
    local folder=$cache/$1
    if [[ ! -d $folder/bin ]]; then
        command -v micromamba >/dev/null || die "this needs micromamba, to install: ${*:2}"
        say "installing conda-forge's ${*:2}, into $folder"
        micromamba create -y -q -p "$folder" -c conda-forge "${@:2}" >&2
    fi
    PATH=$folder/bin:$PATH
}

need_helm() {
    need_conda helm-4.2.0 kubernetes-helm=4.2.0
}

# need_model PYTHON: exports $RKV_MODEL_PYTHON, which runs the Python example, and fetches its model.
# That is conda-forge's, with PyTorch for the CPU, or PYTHON if there is no micromamba.
need_model() {
    local torch=2.13.0 transformers=5.17.0 log
    local folder=$cache/pytorch-cpu-$torch-$transformers
    export RKV_MODEL_PYTHON=$1
    if command -v micromamba >/dev/null; then
        RKV_MODEL_PYTHON=$folder/bin/python
        if [[ ! -e $folder/installed ]]; then
            say "installing conda-forge's PyTorch and Transformers, into $folder"
            # The same release of Python as the one that the module is built for.
            micromamba create -y -q -p "$folder" -c conda-forge "pytorch-cpu=$torch" "transformers=$transformers" \
                "$("$python" -c 'import sys; print("python=%d.%d" % sys.version_info[:2])')" >&2
            touch "$folder/installed"
        fi
    fi
    log=$("$RKV_MODEL_PYTHON" -c 'import huggingface_hub as hub
hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "generation_config.json",
    "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"])' 2>&1) ||
        die "could not fetch distilgpt2:"$'\n'"$log"
}

# need_pypi FOLDER LIST: a virtual environment that holds the packages pinned in LIST, and no others.
need_pypi() {
    local log
    ! cmp -s "$2" "$1/installed" || return 0
    need python3-venv ca-certificates
    say "installing the packages of ${2#"$root"/} with pip, into $1"
    log=$({ "$python" -m venv --clear "$1" &&
        "$1/bin/pip" install --no-deps --no-compile --only-binary :all: -r "$2"; } 2>&1) ||
        die "that failed:"$'\n'"$log"
    cp "$2" "$1/installed"
}

# Exports $RKV_FEAST_PYTHON. Feast is apart from the other hosts, so that a benchmark need not
# install them.
need_feast() {
    need_pypi "$cache/python-feast" "$root/tests/system/python/backends/feast_store/requirements.txt"
    export RKV_FEAST_PYTHON=$cache/python-feast/bin/python
}

# cached NAME COMMAND...: sets $made to a folder in the cache, which COMMAND fills once.
cached() {
    made=$cache/$1
    mkdir -p "$cache"
    exec 9>"$made.lock"
    flock 9
    if [[ ! -d $made ]]; then
        say "making $made"
        rm -rf "$made.part"
        mkdir "$made.part"
        "${@:2}" "$made.part"
        mv "$made.part" "$made"
    fi
    exec 9>&-
}

# need_lab [SERIES [DRIVER]]: as the lab's --kernel and --device.
# shellcheck disable=SC2120 # other files pass them
need_lab() {
    local emulator=qemu-system-x86 kernel=$root/tests/support/lab/kernel
    [[ $(uname -m) != aarch64 ]] || emulator=qemu-system-arm
    need "${lab_packages[@]}" "$emulator"
    "$kernel" --cached "$@" && return
    (($? == 1)) || exit 2 # it has said which argument is wrong
    [[ ${2:-} != siw ]] || need "${module_packages[@]}"
    say "preparing Debian's kernel for the lab${1:+ ($*)}, in $cache"
    # The kernel is only downloaded, but the lists must name a release that is still served.
    "$kernel" "$@" >/dev/null 2>&1 || { update_package_lists && "$kernel" "$@" >/dev/null; }
}

# unpack_arm64 PACKAGE... FOLDER: those and all that they depend on. apt gets a state of its own,
# so this machine's never learns of a second architecture.
unpack_arm64() {
    local folder=${!#} package link
    local state=$folder/apt
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
        -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none)
    mkdir -p "$state"/{lists,archives}/partial
    : >"$state/status"
    "${apt[@]}" update >&2 || say "apt-get update failed; trying the lists that it got"
    "${apt[@]}" install -y --download-only --no-install-recommends "${@:1:$#-1}" >&2
    for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$folder"; done
    # qemu-user looks here first for every path that a test opens, so only the libraries stay.
    find "$folder" -mindepth 1 -maxdepth 1 ! -name lib ! -name usr -exec rm -r {} +
    find "$folder" -type l -lname '/*' | while read -r link; do
        ln -sfnr "$folder$(readlink "$link")" "$link"
    done
}

# Installs the cross compiler and qemu-user, and sets $sysroot to the libraries for arm64.
need_arm64() {
    local package libraries=()
    need "${arm64_packages[@]}"
    for package in "${build_packages[@]}"; do
        [[ $package != lib*-dev && $package != lua-*-dev ]] || libraries+=("$package")
    done
    cached "sysroot-arm64-$(sha256sum <<<"${libraries[*]}" | cut -c -12)" unpack_arm64 "${libraries[@]}"
    sysroot=$made
}

# Debian 12 has it only in the package of the Prometheus server, which would start a service.
need_promtool() {
    if [[ -x $cache/promtool ]] || command -v promtool >/dev/null || ! command -v apt-get >/dev/null; then
        return
    fi
    say "fetching promtool from Debian's prometheus package, into $cache"
    local folder download=(apt-get -qq -o APT::Sandbox::User="$(id -un)" download prometheus)
    mkdir -p "$cache"
    folder=$(mktemp -d -p "$cache")
    (
        cd "$folder" || exit
        "${download[@]}" 2>/dev/null || { update_package_lists && "${download[@]}"; }
        dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
    )
    mv "$folder/usr/bin/promtool" "$cache/"
    rm -r "$folder"
}

# folder_of FLAVOUR: where it is built.
folder_of() {
    if [[ $1 == release ]]; then echo "$root/build"; else echo "$root/build-$1"; fi
}

# configure release|asan|tsan|fuzz|lint|arm64
configure() {
    local options=(-DCMAKE_BUILD_TYPE=Release -DRKV_BUILD_TESTS=ON) log
    case $1 in
    asan) options+=("-DRKV_SANITIZE=address,undefined") ;;
    tsan) options+=(-DRKV_SANITIZE=thread) ;;
    fuzz) options+=(-DCMAKE_C_COMPILER=clang "-DRKV_SANITIZE=address,undefined,fuzzer-no-link") ;;
    lint) options+=(-DRKV_WERROR=ON -DRKV_LTO=OFF) ;; # clang-tidy lacks its flags
    arm64) options+=(-DRKV_WERROR=ON --toolchain "$root/tests/support/dev/arm64.cmake" -DCMAKE_SYSROOT="$sysroot") ;;
    esac
    log=$(cmake -S "$root" -B "$(folder_of "$1")" -G Ninja "${options[@]}" 2>&1) ||
        die "cmake failed:"$'\n'"$log"
}

# build FLAVOUR [TARGET...]: everything, unless targets are named. Only a terminal sees progress.
build() {
    local quiet=(--quiet)
    [[ ! -t 2 ]] || quiet=()
    configure "$1"
    ninja -C "$(folder_of "$1")" "${quiet[@]}" "${@:2}" >&2
}

build_product() {
    build release common/all client/all server/all
}

# Prints an address of this host's first active RDMA device, or fails if there is none.
rdma_address() {
    if [[ -n ${RKV_TEST_ADDR:-} ]]; then
        echo "$RKV_TEST_ADDR"
        return
    fi
    local port interface address
    for port in /sys/class/infiniband/*/ports/*; do
        grep -qs ACTIVE "$port/state" || continue
        # RoCE names its interface in the GID table; InfiniBand and iWARP under the device.
        for interface in $(cat "$port/gid_attrs/ndevs/0" 2>/dev/null ||
            ls "$port/../../device/net" 2>/dev/null); do
            address=$(ip -o -4 address show dev "$interface" up | awk '{print $4; exit}')
            if [[ -n $address ]]; then
                echo "${address%/*}"
                return
            fi
        done
    done
    return 1
}

# Installs the lab unless this host has a device of its own.
need_rdma() {
    need iproute2
    rdma_address >/dev/null || need_lab
}

# with_rdma COMMAND...: runs it with $RKV_TEST_ADDR set, on this host's device or else in the lab.
with_rdma() {
    local address
    if address=$(rdma_address); then
        RKV_TEST_ADDR=$address "$@"
    else
        "$root/tests/support/lab/vm" "$@"
    fi
}

# check_histories FOLDER ARGUMENT...: records histories there, and judges them. The arguments are
# those of record_histories.py; on a device if they name rdma. It needs build_checker.
check_histories() {
    local record=(env PYTHONPATH="$root/tests/support" "$python" tests/stress/record_histories.py "$@")
    rm -rf "$1"
    mkdir -p "$1"
    if [[ " $* " == *" rdma "* ]]; then
        with_rdma "${record[@]}"
    else
        tests/support/dev/unrandomised "${record[@]}"
    fi
    "$checker" -evicts "$1"/evicting-*
    rm "$1"/evicting-*
    "$checker" "$1"/*
    rm -r "$1"
}

# Tests and builds the checker of histories, and sets $checker to it.
build_checker() {
    checker=$root/build/torture/checker
    (cd "$root/tests/stress/checker" && go test ./... && go build -buildvcs=false -o "$checker" .)
}
