# Debian's etcd, for the replicated demo. From the top of the checkout:
#
#   docker build -f docker/etcd.Dockerfile -t rdmakv-etcd .
ARG BASE_IMAGE=debian:bookworm-slim
ARG ETCD_IMAGE=${BASE_IMAGE}

FROM ${ETCD_IMAGE}
LABEL rdmakv.stage=etcd
COPY docker/packages /packages
RUN /packages/install /packages/etcd.txt && rm -r /packages && install -d -m 700 -o etcd -g etcd /data
ENV ETCD_DATA_DIR=/data
USER etcd
VOLUME /data
CMD ["etcd"]
