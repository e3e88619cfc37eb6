# From the repository's root:
#   docker build --platform linux/amd64 -f docker/Dockerfile -t replaysvc .

# Any x86-64 base whose apt has Python 3.11, as Debian 12's does.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3.11 tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ENV REPLAYSVC_ENGINE_DIR=/opt/replaysvc/engine

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3.11-venv ca-certificates
RUN python3.11 -m venv /opt/tools && python3.11 -m venv --without-pip /opt/replaysvc
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all: PIP_NO_DEPS=1
WORKDIR /source
COPY requirements/image.txt requirements/image.build.txt ./
# Behind a proxy that re-signs TLS, build with `--secret id=certificates,src=BUNDLE.pem`.
RUN --mount=type=secret,id=certificates,target=/etc/ssl/certs/ca-certificates.crt \
    /opt/tools/bin/pip install -r image.build.txt \
    && /opt/tools/bin/pip --python /opt/replaysvc install --no-compile -r image.txt
COPY pyproject.toml README.md ./
COPY replaysvc replaysvc
RUN /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/pip --python /opt/replaysvc install dist/*.whl
# Importing the supervisor compiles just the modules that a server uses.
# It needs neither uv nor NumPy's own tests.
RUN --mount=type=secret,id=certificates,target=/etc/ssl/certs/ca-certificates.crt \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt /opt/replaysvc/bin/replaysvc install-engine \
    && /opt/replaysvc/bin/python -I -c 'import replaysvc.server.supervisor' \
    && /opt/tools/bin/pip --python /opt/replaysvc uninstall --yes uv \
    && find /opt/replaysvc/lib/python3.11/site-packages/numpy -name tests -prune -exec rm -r {} +

FROM python
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp replaysvc \
    && install -d -o replaysvc -g replaysvc /data \
    && install -d /etc/replaysvc
COPY --from=build /opt/replaysvc /opt/replaysvc
COPY docker/healthcheck /opt/replaysvc/bin/healthcheck
# A published port reaches only a server that listens on the container's outer interface.
ENV PATH=/opt/replaysvc/bin:$PATH \
    REPLAYSVC_CONFIG=/etc/replaysvc/replay.yaml \
    REPLAYSVC_DATA_DIR=/data \
    REPLAYSVC_LISTEN=all
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 8000 8001
# A large restore takes long. The first success ends the start period.
HEALTHCHECK --interval=10s --timeout=10s --start-period=1h CMD ["healthcheck"]
STOPSIGNAL SIGTERM
# As process 1, Python would ignore a stop that came before its handlers were set.
ENTRYPOINT ["tini", "--", "replaysvc"]
CMD ["serve"]
