# Two images, `--target server` and `--target agent`. See docs/guides/containers.md.
ARG BASE=python:3.15-slim

FROM $BASE AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY bench bench
COPY entropy entropy
COPY ska_kit ska_kit
COPY ska ska
RUN python3 -m venv /opt/ska && /opt/ska/bin/pip install -c requirements.lock '.[postgres]'

FROM $BASE AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ska /opt/ska
# A new volume takes its owner and mode from the folder that it covers.
RUN ln -s /opt/ska/bin/ska /usr/local/bin/ska \
    && useradd --uid 10001 --no-create-home --home-dir /home/ska --shell /usr/sbin/nologin ska \
    && install -d -o ska -g ska -m 700 /etc/ska /home/ska /var/lib/ska /var/lib/ska-server
USER 10001:10001
WORKDIR /home/ska
ENTRYPOINT ["ska"]
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s \
    CMD ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "http://127.0.0.1:9464/health"]

FROM runtime AS agent
ENV SKA_HOME=/var/lib/ska
CMD ["agent", "--metrics", "127.0.0.1:9464"]

FROM runtime AS server
ENV SKA_DIR=/var/lib/ska-server
EXPOSE 8443
CMD ["serve", "--listen", "0.0.0.0:8443", "--metrics", "127.0.0.1:9464"]
