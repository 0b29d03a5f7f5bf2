# ./dev build [TARGET...]

need "${build_packages[@]}"
if (($#)); then
    build release "$@"
else
    build_product
    say "the programs are in build/bin/, and the libraries in build/lib/"
fi
