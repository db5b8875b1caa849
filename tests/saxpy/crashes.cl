// Only for OpenCL on a CPU, where this is a segmentation fault.
__kernel void saxpy(__global float* y) {
    *(volatile __global int*)8 = 1;
}
