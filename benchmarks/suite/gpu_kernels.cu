// Hand-written CUDA for the workloads of gpu_workloads.py. Each kernel takes the workload's arrays and then `n`, the side
// of its square matrices. A vector has n * n elements. Blocks have 256 threads, and any number of them is right.

#define FIRST (blockIdx.x * 256 + threadIdx.x)
#define STRIDE (gridDim.x * 256)

// The first thread of the block gets the sum.
__device__ float block_sum(float value) {
    __shared__ float parts[8];
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < 8; warp++) value += parts[warp];
    return value;
}

extern "C" __global__ void saxpy(const float* __restrict__ x, const float* __restrict__ y, float* out, int n) {
    for (int i = FIRST; i < n * n; i += STRIDE) out[i] = 2.5f * x[i] + y[i];
}

extern "C" __global__ void stencil(const float* __restrict__ u, float* out, int n) {
    for (int i = 1 + blockIdx.x; i < n - 1; i += gridDim.x)
        for (int at = i * n + 1 + threadIdx.x; at < i * n + n - 1; at += 256)
            out[at] = 0.25f * (u[at - n] + u[at + n] + u[at - 1] + u[at + 1]);
}

extern "C" __global__ void dot(const float* __restrict__ x, const float* __restrict__ y, float* out, int n) {
    float total = 0;
    for (int i = FIRST; i < n * n; i += STRIDE) total += x[i] * y[i];
    total = block_sum(total);
    if (threadIdx.x == 0) atomicAdd(out, total);
}

extern "C" __global__ void histogram(const int* __restrict__ keys, int* bins, int n) {
    __shared__ int own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = FIRST; i < n * n; i += STRIDE) atomicAdd(&own[keys[i]], 1);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

extern "C" __global__ void row_sums(const float* __restrict__ m, float* out, int n) {
    for (int i = blockIdx.x; i < n; i += gridDim.x) {
        float total = 0;
        for (int j = threadIdx.x; j < n; j += 256) total += m[i * n + j];
        total = block_sum(total);
        if (threadIdx.x == 0) out[i] += total;
    }
}

extern "C" __global__ void waves(const float* __restrict__ x, float* out, int n) {
    for (int i = FIRST; i < n * n; i += STRIDE) out[i] = expf(-x[i]) * sinf(9 * x[i]) + logf(1 + x[i]);
}
