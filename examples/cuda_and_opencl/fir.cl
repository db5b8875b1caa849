__kernel void fir(__global float* out, __global const float* x, __constant float* weights,
                  __local float* tile, int n, int taps) {
    const int first = get_group_id(0) * block_size_x, own = get_local_id(0);
    for (int i = own; i < block_size_x + taps - 1 && first + i < n; i += block_size_x) {
        tile[i] = x[first + i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (first + own + taps <= n) {
        float sum = 0.0f;
        for (int j = 0; j < taps; j++) sum += weights[j] * tile[own + j];
        out[first + own] = sum;
    }
}
