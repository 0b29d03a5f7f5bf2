# ./dev lab [OPTION...] COMMAND...

case ${1:---help} in
-h | --help) ;;
*) need_lab ;;
esac
exec "$root/tests/support/lab/vm" "$@"
