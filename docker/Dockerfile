# The library and the harness in one image. docs/how-to/remote-engine.md describes the arguments.
# From the top of a checkout: docker build -f docker/Dockerfile -t shmharness .

ARG BASE=python:3.11-slim
ARG BUILD_BASE=${BASE}

FROM ${BUILD_BASE} AS build
RUN command -v c++ || (apt-get update && apt-get install -y --no-install-recommends g++)
RUN python3 -m venv /opt/shmtransport
ENV PATH=/opt/shmtransport/bin:$PATH
COPY . /source
ARG TORCH=0
# The build has no .git to read the commit from.
ARG SHMTRANSPORT_COMMIT
RUN set -e; \
    if [ -d /source/docker/wheels ]; then \
        export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source/docker/wheels; \
    fi; \
    case "$TORCH" in \
        0) pip install --no-cache-dir '/source[kubernetes]' ;; \
        1) pip install --no-cache-dir '/source[kubernetes,torch]'; python3 -m shmtransport.pytorch.rpc ;; \
        *) echo "TORCH is 0 or 1, not $TORCH" >&2; exit 1 ;; \
    esac
# On Kubernetes, this starts a command in any other image.
RUN c++ -x c -static -Os -s -o /opt/shmtransport/bin/redirect-output /source/docker/redirect_output.c

FROM ${BASE}
# Two of the faults fail system calls with strace, and addr2line names the functions of a stack.
RUN (command -v strace && command -v addr2line) || (apt-get update \
    && apt-get install -y --no-install-recommends binutils strace \
    && rm -rf /var/lib/apt/lists/*)
COPY --from=build /opt/shmtransport /opt/shmtransport
ENV PATH=/opt/shmtransport/bin:$PATH
# This fails if the two bases have different Pythons, or this one lacks the libstdc++ that re2 needs.
RUN python3 -c "import shmtransport, re2" && shmharness --version
ENTRYPOINT ["shmharness"]
CMD ["--help"]
