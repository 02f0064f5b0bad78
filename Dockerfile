# docker build -t rollserve .
# docker build -t rollserve --build-arg BASE_IMAGE=<a vendor's image with Python 3.11+> --build-arg CONSTRAINTS=/dev/null .
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
USER root
RUN command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
COPY . /source
# The kernels are optional to the build, so check that they made it into the wheel.
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source \
    && python3 -m zipfile --list /wheels/rollserve-*.whl | grep -q '_kernels.*\.so' \
    && cp /source/constraints.txt /wheels/

FROM ${BASE_IMAGE}
ARG EXTRAS=s3
# A vendor's image pins torch and transformers by itself.
ARG CONSTRAINTS=/wheels/constraints.txt
USER root
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir --constraint "${CONSTRAINTS}" "$(echo /wheels/rollserve-*.whl)[${EXTRAS}]" \
    && useradd --uid 10001 --create-home rollserve \
    && mkdir -p /opt/ml/model

LABEL com.amazonaws.sagemaker.capabilities.multi-models=true \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# Only /tmp is sure to be writable on SageMaker.
ENV HF_HOME=/tmp/huggingface \
    DJL_CACHE_DIR=/tmp/cache
USER 10001
WORKDIR /home/rollserve
EXPOSE 8080
ENTRYPOINT ["rollserve-container"]
CMD ["serve"]
