//! Runs quantized language models (GGUF files) on GPUs and CPUs.
