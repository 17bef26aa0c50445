# Two serving images, neither with torch: `--target cpu` (the default) and `--target cuda`.
FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY core core
COPY training training
COPY service service
COPY cli cli
COPY models models
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home latentwatch \
    && install --directory --owner latentwatch /data
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[connect]"
# The private Redis's server, so that no container has to fetch one.
RUN export XDG_CACHE_HOME=/opt ORT_DISABLE_TELEMETRY=1 \
    && python -c "from latentwatch_service.storage.private_redis import find_server; find_server()" \
    && ln -s /opt/latentwatch/valkey-server-*/bin/valkey-server /usr/local/bin/ \
    && rm -rf /opt/latentwatch/index /opt/latentwatch/packages \
    && chmod -R a+rX /opt \
    && valkey-server --version
COPY models/pumps.onnx /models/pumps.onnx
ENV ORT_DISABLE_TELEMETRY=1 \
    LATENTWATCH_HOST=0.0.0.0 \
    LATENTWATCH_HTTP_PORT=8000 \
    LATENTWATCH_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
# It ignores http_proxy, since no proxy can reach the container's loopback.
HEALTHCHECK --interval=10s --timeout=3s --start-period=30s CMD ["python", "-c", \
    "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:%s/readyz' % os.environ['LATENTWATCH_HTTP_PORT'])"]
ENTRYPOINT ["latentwatch"]
CMD ["serve", "/models/pumps.onnx"]

# NVIDIA's libraries come as wheels; the container runtime brings the driver (580 or later).
FROM base AS cuda
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda]"
ENV LATENTWATCH_DEVICE=cuda \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
USER 10001
