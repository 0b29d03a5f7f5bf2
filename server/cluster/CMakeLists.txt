pkg_check_modules(curl REQUIRED IMPORTED_TARGET GLOBAL libcurl)
pkg_check_modules(charter_json REQUIRED IMPORTED_TARGET GLOBAL jansson)

# What etcd holds, how it is reached, and the commands that edit it.
add_library(rkv_charter STATIC
    charter.c charter_json.c fields.c
    endpoint.c etcd.c gateway.c registry.c
    admin.c admin/plan.c admin/shares.c admin/status.c admin/words.c
)
target_link_libraries(rkv_charter PUBLIC rkv_common PkgConfig::charter_json
                      PRIVATE rkv_disk PkgConfig::curl)
