# ./dev lab [OPTION...] COMMAND...

# What is installed depends on two of the options. The lab itself checks the rest.
prepare() {
    local series=6.1 driver=rxe
    while [[ ${1:-} == -* && $1 != -- ]]; do
        case $1 in
        -h | --help) return ;;
        --stdin | --pair) shift && continue ;;
        --kernel) series=${2:-} ;;
        --device) driver=${2:-} ;;
        esac
        shift 2 || return 0
    done
    need_lab "$series" "$driver"
}

(($# == 0)) || prepare "$@"
exec "$root/tests/support/lab/vm" "$@"
