# ./dev lint [FILE...]: every check runs, and the command fails if any did.

ruff_version=0.6.9
ruff=$cache/ruff-$ruff_version/bin/ruff

need "${build_packages[@]}" "${lint_packages[@]}"

files=()
for file; do
    [[ -e $file ]] || die "there is no file $file"
    mapfile -t -O "${#files[@]}" files < <(find "$file" -type f -exec realpath --relative-to "$root" {} +)
done
cd "$root" || exit
(($#)) || mapfile -t files < <(git ls-files --cached --others --exclude-standard)

c_files=() c_sources=() shell_files=() python_files=() typed_files=() go_modules=()
mapfile -t files < <(printf '%s\n' "${files[@]}" | sort -u)
for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
    *.c) c_files+=("$file") c_sources+=("$file") ;;
    *.h) c_files+=("$file") ;;
    *.sh) shell_files+=("$file") ;;
    */test_*.py | */conftest.py) python_files+=("$file") ;;
    *.py | *.pyi) python_files+=("$file") typed_files+=("$file") ;;
    *.go) [[ " ${go_modules[*]} " == *" ${file%/*} "* ]] || go_modules+=("${file%/*}") ;;
    *) if [[ -x $file ]] && head -n 1 "$file" | grep -aq '^#!.*sh$'; then shell_files+=("$file"); fi ;;
    esac
done

failed=()
# check NAME COMMAND...
check() {
    say "lint: $1"
    "${@:2}" || failed+=("$1")
}

# Warnings of gcc. clang-tidy gives those of clang.
compile() {
    local targets=("${c_sources[@]/#/$root/}")
    ((named)) || targets=()
    build lint -k 0 "${targets[@]/%/^}"
}

tidy() {
    printf '%s\0' "${c_sources[@]}" |
        xargs -0 -n 1 -P "$(nproc)" tests/support/dev/tidy "$(folder_of lint)" 2>&1 |
        sed '/^[0-9]* warnings\? generated\.$/d'
}

# Cycles of calls show only in a whole build.
structure() {
    local scope=(--build "$(folder_of lint)")
    ((named == 0)) || scope=("${files[@]}")
    "$python" tests/support/dev/structure.py "${scope[@]}"
}

check_go() (
    cd "$1" && ! gofmt -d . | grep '' && go vet ./...
)

named=$#
((${#c_files[@]} == 0)) || check clang-format clang-format --dry-run -Werror "${c_files[@]}"
if ((${#c_sources[@]})); then
    check -Werror compile
    check clang-tidy tidy
fi
check structure structure
if ((${#shell_files[@]})); then
    # The pieces of ./dev share variables, which a check of one file cannot see.
    for file in "${shell_files[@]}"; do
        case $file in
        dev | tests/support/dev/*.sh | tests/stress/*.sh) pieces+=("$file") ;;
        *) scripts+=("$file") ;;
        esac
    done
    [[ ! -v pieces ]] || check "shellcheck of dev" shellcheck -x -s bash -e SC2034,SC2154 "${pieces[@]}"
    [[ ! -v scripts ]] || check shellcheck shellcheck -x "${scripts[@]}"
fi
if ((${#python_files[@]})); then
    if [[ ! -x $ruff ]]; then
        say "installing ruff $ruff_version with pip, into ${ruff%/bin/*}"
        "$python" -m venv "${ruff%/bin/*}"
        "${ruff%/*}/pip" install --quiet "ruff==$ruff_version"
    fi
    check "ruff check" "$ruff" check --quiet --config tests/support/dev/ruff.toml "${python_files[@]}"
    check "ruff format ($ruff format --config tests/support/dev/ruff.toml)" \
        "$ruff" format --quiet --diff --config tests/support/dev/ruff.toml "${python_files[@]}"
fi
# One run for each folder under tests/, since their scripts may share module names.
for folder in $(printf '%s\n' "${typed_files[@]}" | cut -d / -f 1-2 | sort -u); do
    mapfile -t group < <(printf '%s\n' "${typed_files[@]}" | grep -E "^$folder(/|$)")
    check "mypy $folder" env MYPYPATH=tests/support \
        "$python" -m mypy --strict --no-error-summary "${group[@]}"
done
check_stub() {
    build lint rdmakv_python && env PYTHONPATH="$(folder_of lint)/python" MYPYPATH=client/python \
        "$python" -m mypy.stubtest --concise rdmakv._native
}
[[ " ${files[*]}" != *" client/python/"* ]] || check "the Python module against its stub" check_stub
for module in "${go_modules[@]}"; do
    need_go
    check "gofmt and go vet" check_go "$module"
done

((${#failed[@]} == 0)) || die "lint failed: $(printf '%s; ' "${failed[@]}")"
say "lint passed"
