# The demo's warehouse and Git server. They run in the cluster, so that any cluster can reach them.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends git postgresql \
 && rm -rf /var/lib/apt/lists/* \
 && ln -s /usr/lib/postgresql/*/bin/initdb /usr/lib/postgresql/*/bin/postgres /usr/local/bin/ \
 && useradd --uid 65532 --home-dir /tmp --no-create-home demo

COPY hack/__init__.py hack/gitserver.py hack/system.py hack/demo_services.py /demo/hack/
COPY examples/shop /demo/examples/shop
WORKDIR /demo
USER 65532:65532
CMD ["python3", "-m", "hack.demo_services"]
