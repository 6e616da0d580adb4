# PyTorch's wheels bring CUDA with them, so the host needs only the NVIDIA driver and container toolkit.
FROM python:3.11.13-slim-bookworm AS build
WORKDIR /source
RUN python -m venv /opt/wsipipe
COPY requirements.lock ./
RUN /opt/wsipipe/bin/pip install --no-cache-dir --requirement requirements.lock
COPY pyproject.toml README.md LICENSE ./
COPY wsipipe wsipipe
RUN /opt/wsipipe/bin/pip install --no-cache-dir --no-deps . && /opt/wsipipe/bin/pip check

FROM python:3.11.13-slim-bookworm
# torch.compile needs a C++ compiler. Debian keeps only a package's latest version, so it cannot be pinned.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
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
