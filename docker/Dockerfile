# Build from the repository's root: docker build -f docker/Dockerfile -t adloom .
FROM python:3.12-slim AS build
# The CPU build of torch leaves out several gigabytes of CUDA. For a GPU, pass TORCH_BACKEND=cu130.
ARG TORCH_BACKEND=cpu
RUN pip install --no-cache-dir uv
COPY . /source
RUN uv venv /opt/adloom \
    && uv pip install --python /opt/adloom --no-cache --compile-bytecode --torch-backend "$TORCH_BACKEND" "/source[avro]"

FROM python:3.12-slim
ARG TORCH_BACKEND=cpu
# Triton compiles a launcher in C for each GPU kernel.
RUN [ "$TORCH_BACKEND" = cpu ] \
    || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*)
RUN useradd --uid 10001 --create-home adloom && install -d -o adloom /data /cache
COPY --from=build /opt/adloom /opt/adloom
# Numba compiles for the processor that it runs on, so its cache is a volume and not part of the image.
ENV PATH=/opt/adloom/bin:$PATH ADLOOM_DATA_DIR=/data NUMBA_CACHE_DIR=/cache
USER 10001
WORKDIR /project
VOLUME ["/data", "/cache"]
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz', timeout=5)"]
ENTRYPOINT ["adloom"]
CMD ["run"]
