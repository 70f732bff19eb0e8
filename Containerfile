# The server alone, from the archive that scripts/wheel has left in dist/. docs/install.md says how to run it.
FROM debian:12-slim

# Security updates matter more here than pinned versions.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install --yes --no-install-recommends ca-certificates ocl-icd-libopencl1 \
  && rm -rf /var/lib/apt/lists/* \
  && useradd --create-home --uid 1000 nybble \
  && install --directory --owner nybble /cache

ADD dist/nybble-*-linux-x86_64.tar.gz /opt/
RUN ln -s /opt/nybble-*/bin/nybble /usr/local/bin/nybble

USER 1000
ENV HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["nybble", "serve", "--host", "0.0.0.0"]
