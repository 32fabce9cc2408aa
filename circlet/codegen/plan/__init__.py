"""From the lowered IR to a schedule of fused kernels: fusion, tiling, weight packing and memory planning."""
