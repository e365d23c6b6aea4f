# The example processor with gpu-share. Build from the repository's root:
#   docker build -f examples/containers/Dockerfile -t ocrd-sauvola .

# The guard is C, so gpu-share is built where there is a compiler. It needs no CUDA toolkit.
FROM python:3.11 AS build
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src /src/examples/ocrd

# PyTorch's wheels bring their CUDA libraries, and the container runtime brings the driver.
FROM python:3.11-slim
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl

# No cap is built in: the operator sets it when the container starts.
ENV HOME=/tmp
WORKDIR /data
USER 1000:1000
CMD ["ocrd-sauvola-binarize", "--help"]
