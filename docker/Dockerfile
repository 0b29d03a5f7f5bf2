# kvserver, kvctl and kvbench. From the top of the checkout:
#
#   docker build -f docker/Dockerfile -t rdmakv .
#
# Both images must be Debian 12. Ones that already hold packages/*.txt need no network.
ARG BASE_IMAGE=debian:bookworm-slim
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS build
LABEL rdmakv.stage=build
COPY docker/packages /packages
RUN /packages/install /packages/build.txt
COPY CMakeLists.txt /source/
COPY packaging /source/packaging
COPY include /source/include
COPY common /source/common
COPY client /source/client
COPY server /source/server
ARG BUILD_TYPE=Release
RUN cmake -S /source -B /build -G Ninja -DCMAKE_BUILD_TYPE="${BUILD_TYPE}" \
    && cmake --build /build \
    && cmake --install /build --component programs --strip --prefix /installed

FROM ${BASE_IMAGE}
LABEL rdmakv.stage=run
COPY docker/packages /packages
RUN /packages/install /packages/run.txt && rm -r /packages \
    && useradd --uid 7477 --user-group --no-create-home --shell /usr/sbin/nologin rdmakv \
    && install -d -o rdmakv -g rdmakv /data /data-backups /run/rdmakv
# Kubernetes adds a capability only to the bounding set of a user who is not root. This copy can pass
# IPC_LOCK on from there, and gains nothing where it was not added. See docs/reference/containers.md.
RUN cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock
COPY --from=build /installed/bin /usr/local/bin/
COPY docker/demo docker/failover /usr/local/bin/
ENV RDMAKV_DATA_DIR=/data RDMAKV_SOCKET=/run/rdmakv/kvserver.sock
USER 7477:7477
VOLUME /data /data-backups
# By the socket, which reaches this server alone whatever its address and its cluster.
HEALTHCHECK --interval=15s --timeout=30s --start-period=10m \
    CMD kvctl -s "local://${RDMAKV_SOCKET}" ping || exit 1
CMD ["kvserver"]
