# What cmake --install and cpack put where. docs/reference/install.md lists the components.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/rdmakv)
set(pkgconfig_folder ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(TARGETS rdmakv rdmakv_static EXPORT rdmakv
    LIBRARY COMPONENT library NAMELINK_COMPONENT development
    ARCHIVE COMPONENT development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}
)
install(FILES ${PROJECT_SOURCE_DIR}/include/rdmakv.h TYPE INCLUDE COMPONENT development)

install(EXPORT rdmakv NAMESPACE rdmakv:: FILE rdmakv-targets.cmake
    DESTINATION ${package_folder} COMPONENT development)
write_basic_package_version_file(rdmakv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES rdmakv-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/rdmakv-config-version.cmake
    DESTINATION ${package_folder} COMPONENT development)

# Relative to the file itself, so that the installed tree may be moved.
file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" pkgconfig_to_prefix ${pkgconfig_to_prefix})
file(RELATIVE_PATH prefix_to_lib ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(rdmakv.pc.in rdmakv.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rdmakv.pc
    DESTINATION ${pkgconfig_folder} COMPONENT development)

install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright COMPONENT documents)
if(RKV_CLIENT_ONLY)
    return()
endif()

install(TARGETS kvserver kvctl kvbench COMPONENT programs)
# Laid out as in the source, so that the links between pages hold.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC COMPONENT documents
    FILES_MATCHING PATTERN *.md PATTERN *.svg PATTERN man EXCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md
    ${PROJECT_SOURCE_DIR}/conf/kvserver.conf TYPE DOC COMPONENT documents)
install(FILES rdmakv.sysusers DESTINATION lib/sysusers.d RENAME rdmakv.conf COMPONENT service)

# These two run while installing, since only then is the prefix known and are the programs built.
configure_file(install-service.cmake.in install-service.cmake @ONLY)
install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/install-service.cmake COMPONENT service)
if(NOT CMAKE_CROSSCOMPILING)
    configure_file(install-manuals.cmake.in install-manuals.cmake @ONLY)
    install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/install-manuals.cmake COMPONENT documents)
endif()

if(PROJECT_IS_TOP_LEVEL)
    set(CPACK_GENERATOR DEB)
    set(CPACK_SOURCE_GENERATOR "")
    set(CPACK_PACKAGE_CONTACT "The rdmakv maintainers")
    set(CPACK_PACKAGE_DESCRIPTION
        "The server, its command-line tools, and the C client library with its header.")
    set(CPACK_STRIP_FILES ON)
    set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
        GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
    set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
    set(CPACK_DEBIAN_PACKAGE_SECTION database)
    set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
    set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
    set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
    # libibverbs loads its providers at run time, where dpkg-shlibdeps cannot see them.
    set(CPACK_DEBIAN_PACKAGE_DEPENDS "adduser, ibverbs-providers")
    set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "iproute2, rdma-core")
    set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libibverbs-dev, librdmacm-dev, libsodium-dev, libssl-dev, pkg-config")
    set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
    foreach(file conffiles triggers postinst prerm postrm)
        list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_SOURCE_DIR}/debian/${file})
    endforeach()
    include(CPack)
endif()
