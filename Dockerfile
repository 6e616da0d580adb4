# PyTorch's wheels bring CUDA with them, so the host needs only the NVIDIA driver and container toolkit.
ARG BASE=python:3.11.13-slim-bookworm

FROM $BASE AS build
# cu130; cu126 for V100, P100 and drivers before 580; or cpu for a small image
ARG CUDA=cu130
ARG TORCH_INDEX=https://download.pytorch.org/whl/$CUDA
WORKDIR /source
RUN python3 -m venv /opt/wsipipe
ENV PATH=/opt/wsipipe/bin:$PATH PIP_NO_CACHE_DIR=1
COPY requirements.lock ./
# The lock holds PyPI's torch, which is for cu130. Another build replaces it and the libraries that it brings.
RUN if [ "$CUDA" = cu130 ]; then pip install --requirement requirements.lock; else \
        grep -Ev '^(cuda-|nvidia-|triton=|torch=|torchvision=)' requirements.lock > common.lock \
        && pip install --no-deps --requirement common.lock \
        && pip install --index-url "$TORCH_INDEX" $(grep -E '^(torch|torchvision)=' requirements.lock); fi
COPY pyproject.toml README.md LICENSE ./
COPY wsipipe wsipipe
RUN pip install --no-deps . && pip check

FROM $BASE
ARG CUDA=cu130
# torch.compile needs a C++ compiler, and pays only on a GPU. Debian keeps one version of it, so it cannot be pinned.
RUN if [ "$CUDA" != cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; fi \
    && install --directory --mode 1777 /work /weights
COPY --from=build /opt/wsipipe /opt/wsipipe
# A user given by --user has no name or home, and torch and matplotlib look for both.
ENV PATH=/opt/wsipipe/bin:$PATH \
    USER=wsipipe \
    HOME=/tmp \
    HF_HOME=/weights \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONNOUSERSITE=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["wsipipe"]
CMD ["--help"]
