// A kernel that is launched to overlap starts while the one before it still runs. Until that one has
// ended, it only has its inputs brought into the L2 cache, which is coherent.

// Prefetches up to 64 KiB of this workgroup's share of a buffer that has at most `most` bytes.
FUNCTION void prefetch(const char* buffer, u64 bytes, u32 most) {
#if __CUDA_ARCH__ >= 900
    u32 vectors = (u32)(bytes / 16), groups = gridDim.x * gridDim.y * gridDim.z;
    u32 share = vectors / groups + (vectors % groups != 0);
    u64 first = (u64)(blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) * share;
    if (first >= vectors || bytes > most) return;
    u32 size = 16 * min(min(share, vectors - (u32)first), 4096u);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(buffer + 16 * first), "r"(size));
#endif
}

// Waits for the kernel before, and then lets the next one start.
FUNCTION void follow() {
#if __CUDA_ARCH__ >= 900
    u64 now;
    asm volatile("griddepcontrol.wait; mov.u64 %0, %%clock64;" : "=l"(now) :: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
    // The compiler may move loads of `restrict` data above the wait, but not above this test.
    if (now == ~0ull) __trap();
#endif
}
