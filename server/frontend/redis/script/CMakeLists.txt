pkg_check_modules(lua REQUIRED IMPORTED_TARGET GLOBAL lua5.1-cjson lua5.1-bitop lua5.1)
target_sources(rkv_resp PRIVATE
    api.c cache.c commands.c convert.c interpreter.c json.c patterns.c run.c runners.c sandbox.c
    scripts.c shebang.c vm.c
)
target_link_libraries(rkv_resp PRIVATE PkgConfig::lua PkgConfig::openssl PkgConfig::sodium)
