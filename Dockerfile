# NOT BUILT: nobody has built or run this image yet.
#
#   docker build -t afdserve .
#   docker run --gpus all --ipc host -p 8000:8000 -v ~/.cache/huggingface:/root/.cache/huggingface \
#       afdserve serve Qwen/Qwen3-30B-A3B --host 0.0.0.0
#
# vLLM's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM python:3.11-slim

# Triton and the CPU experts compile small C files at start-up.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/afdserve/
COPY src /opt/afdserve/src
RUN pip install --no-cache-dir -c /opt/afdserve/constraints.txt /opt/afdserve

# FlashInfer's sampler would compile with nvcc, from a CUDA toolkit that this image lacks.
ENV VLLM_USE_FLASHINFER_SAMPLER=0
EXPOSE 8000 1239
ENTRYPOINT ["afd"]
CMD ["--help"]
