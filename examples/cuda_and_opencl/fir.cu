__constant__ float coefficients[256];

template <int BLOCK>
__global__ void fir(float* __restrict__ out, const float* __restrict__ x, int n, int taps) {
    extern __shared__ float tile[];
    const int first = blockIdx.x * BLOCK, own = threadIdx.x;
    for (int i = own; i < BLOCK + taps - 1 && first + i < n; i += BLOCK) tile[i] = x[first + i];
    __syncthreads();

    if (first + own + taps > n) return;
    float sum = 0.0f;
    for (int j = 0; j < taps; j++) sum += coefficients[j] * tile[own + j];
    out[first + own] = sum;
}
