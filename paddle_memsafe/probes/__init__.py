"""Read-only views of memory: the host, Paddle's allocator and NVML. Values that cannot be read are None."""
