# docs/deployment.md says how to run this image, and what of it has been checked.
#
# vLLM's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM python:3.11-slim-bookworm

# Triton and the CPU experts compile C at start-up, and nvcc needs g++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# DeepGEMM and FlashInfer compile their kernels. Keep this at the CUDA version of torch.
COPY --from=nvidia/cuda:13.0.2-devel-ubuntu22.04 /usr/local/cuda-13.0 /usr/local/cuda

COPY pyproject.toml constraints.txt README.md LICENSE /opt/afdserve/
COPY src /opt/afdserve/src
RUN pip install --no-cache-dir -c /opt/afdserve/constraints.txt /opt/afdserve

# GKE mounts the driver under /usr/local/nvidia, where the loader would not look.
ENV CUDA_HOME=/usr/local/cuda \
    PATH=/usr/local/cuda/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000 1239
# As process 1, afd would not get SIGTERM while it downloads or loads a model.
ENTRYPOINT ["tini", "--", "afd"]
CMD ["--help"]
