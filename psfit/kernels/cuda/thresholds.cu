// Projections of whole matrices, and the steps around them. T is float, and so is the arithmetic.
// Scores are never negative, so they are compared by their bits.

#define DIGIT_BITS 11

typedef unsigned char Flag;

// Set the flags of `count` scores that exceed `edge`, and of the first `room` of the `ties` that
// equal it. Only a block in which the room runs out has to go through its ties in order.
__device__ inline void keep(const int* bits, Index count, Index edge, double ties, double room,
                            Flag* mask) {
    for (Index i = threadIdx.x; i < count; i += blockDim.x)
        mask[i] = bits[i] > edge || (bits[i] == edge && ties <= room);
    __syncthreads();
    if (threadIdx.x == 0 && ties > room)
        for (Index i = 0; i < count && room > 0; ++i)
            if (bits[i] == edge) mask[i] = 1, --room;
}

__device__ inline double count_from(const int* bits, Index count, Index least) {
    int found = 0;
    for (Index i = threadIdx.x; i < count; i += blockDim.x) found += bits[i] >= least;
    return block_sum(found);
}

// A thread for each score, which counts those ahead of it in its run.
template <typename T>
__global__ void short_runs(const T* scores, Index size, Index n, Index m, Flag* mask) {
    const int* bits = (const int*)scores;
    const Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size) return;
    int ahead = 0;
    for (Index first = i - i % m, j = first; j < first + m; ++j)
        ahead += bits[j] > bits[i] || (bits[j] == bits[i] && j < i);
    mask[i] = ahead < n;
}

// A block for each run, which finds the n-th largest by bisection on its bits.
template <typename T>
__global__ void long_runs(const T* scores, Index n, Index m, Flag* mask) {
    const int* bits = (const int*)scores + blockIdx.x * m;
    Index edge = 0;
    double above = 0, from_edge = m;
    for (int bit = 30; bit >= 0 && from_edge > n; --bit) {
        const double count = count_from(bits, m, edge | 1 << bit);
        if (count < n) above = count;
        else edge |= 1 << bit, from_edge = count;
    }
    keep(bits, m, edge, from_edge - above, n - above, mask + blockIdx.x * m);
}

// In the next three, a block takes `share` consecutive scores.
template <typename T>
__global__ void digit_counts(const T* scores, Index size, Index share, const Index* prefix,
                             Index shift, double* partial) {
    const int digits = 1 << DIGIT_BITS;
    __shared__ int counts[digits];
    const int* bits = (const int*)scores + blockIdx.x * share;
    for (int digit = threadIdx.x; digit < digits; digit += blockDim.x) counts[digit] = 0;
    __syncthreads();
    for (Index i = threadIdx.x; i < smaller(share, size - blockIdx.x * share); i += blockDim.x) {
        const int head = bits[i] >> shift;
        if (head >> DIGIT_BITS == *prefix) atomicAdd(&counts[head & (digits - 1)], 1);
    }
    __syncthreads();
    for (int digit = threadIdx.x; digit < digits; digit += blockDim.x)
        partial[(Index)blockIdx.x * digits + digit] = counts[digit];
}

template <typename T>
__global__ void count_ties(const T* scores, Index size, Index share, const Index* edge,
                           double* ties) {
    const int* bits = (const int*)scores + blockIdx.x * share;
    int found = 0;
    for (Index i = threadIdx.x; i < smaller(share, size - blockIdx.x * share); i += blockDim.x)
        found += bits[i] == *edge;
    const double total = block_sum(found);
    if (threadIdx.x == 0) ties[blockIdx.x] = total;
}

// `ties` holds the running total of `count_ties`.
template <typename T>
__global__ void above_threshold(const T* scores, Index size, Index share, const Index* edge,
                                const double* ties, const double* room, Flag* mask) {
    const Index first = blockIdx.x * share;
    const double earlier = blockIdx.x ? ties[blockIdx.x - 1] : 0;
    keep((const int*)scores + first, smaller(share, size - first), *edge,
         ties[blockIdx.x] - earlier, *room - earlier, mask + first);
}

template <typename T>
__global__ void reflect(const T* V, const Flag* mask, const T* centre, Index size, T* out) {
    const Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) out[i] = (mask[i] ? V[i] : -V[i]) - centre[i];
}

template <typename T>
__global__ void advance(T* V, const Flag* mask, const T* W0, Index size, Index width, double step,
                        const T* factors, T* move) {
    const Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size) return;
    const T moved = V[i] + (T)step * (W0[i] + move[i] - (mask[i] ? V[i] : (T)0));
    V[i] = moved;
    move[i] = fabsf(moved) * factors[mask[i] * width + i % width];
}
