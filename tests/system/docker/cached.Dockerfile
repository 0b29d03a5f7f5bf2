# The lab's BUILD_IMAGE: the build packages, and a compiler cache that the host has filled.
ARG BASE
FROM ${BASE}
COPY . /compiled
ENV CMAKE_C_COMPILER_LAUNCHER=ccache CCACHE_CONFIGPATH=/compiled/ccache.conf
