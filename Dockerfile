# docker build -t rollserve .
# docker build -t rollserve --build-arg RUN_AS=root --build-arg SERVING_COMPAT=djl-0.36 .    # for SageMaker
# docker build -t rollserve --build-arg BASE_IMAGE=<a vendor's image with Python 3.11+> --build-arg CONSTRAINTS=/dev/null .
ARG BASE_IMAGE=python:3.11-slim

# The build compiles the CPU's kernels, and Triton compiles a GPU's at run time.
FROM ${BASE_IMAGE} AS base
USER root
RUN command -v cc \
    || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*)

FROM base AS build
COPY . /source
# The kernels are optional to the build, so check that they made it into the wheel.
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source \
    && python3 -m zipfile --list /wheels/rollserve-*.whl | grep -q '_kernels.*\.so' \
    && cp /source/constraints.txt /wheels/

FROM base
ARG EXTRAS=otel,s3,scripts
# A vendor's image pins torch and transformers by itself.
ARG CONSTRAINTS=/wheels/constraints.txt
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir --constraint "${CONSTRAINTS}" "$(echo /wheels/rollserve-*.whl)[${EXTRAS}]" \
    && useradd --uid 10001 --create-home rollserve \
    && mkdir -p /opt/ml/model

LABEL com.amazonaws.sagemaker.capabilities.multi-models=true \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# Only /tmp is sure to be writable on SageMaker.
ENV HF_HOME=/tmp/huggingface \
    DJL_CACHE_DIR=/tmp/cache \
    TRITON_CACHE_DIR=/tmp/triton
# The container that this image replaces. An empty variable counts as unset.
ARG SERVING_COMPAT=
ENV SERVING_COMPAT=${SERVING_COMPAT}
# SageMaker expects root.
ARG RUN_AS=10001
USER ${RUN_AS}
WORKDIR /home/rollserve
EXPOSE 8080
ENTRYPOINT ["rollserve-container"]
CMD ["serve"]
