# An example of an image for a DbtProject: dbt and an adapter, with no project and nothing of kubedbt.
#
#   docker build -f docker/dbt.Dockerfile -t dbt-postgres:1.11 .
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

# `dbt deps` needs git for Git packages, and ssh, with a user that has a name, for SSH URLs.
RUN apt-get update \
 && apt-get install -y --no-install-recommends git openssh-client \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 65532 --home-dir /tmp --no-create-home dbt

# Pods cannot write bytecode, so what is not compiled here is compiled again by every task. pip
# compiles the packages, and the python images ship their standard library without bytecode.
COPY constraints/dbt-1.11.txt /tmp/constraints.txt
RUN python3 -m venv /opt/dbt \
 && /opt/dbt/bin/pip install --no-cache-dir -c /tmp/constraints.txt dbt-postgres \
 && python3 -m compileall -q -x 'test|lib2to3' \
      "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

ENV PATH=/opt/dbt/bin:$PATH
USER 65532:65532
