// Passes over a CSC matrix with p columns, whose indices have the type I.

template <typename T, typename I>
__global__ void sparse_moments(const T* __restrict__ data, const I* __restrict__ rows,
                               const I* __restrict__ starts, Index p, Index lanes,
                               const double* __restrict__ weights,
                               const double* __restrict__ values, double* __restrict__ out) {
    const Teams teams(lanes, 1);
    const Index column = (Index)blockIdx.x * teams.count + teams.team;
    double sums[3] = {0, 0, 0};
    if (column < p) {
        for (Index at = (Index)starts[column] + teams.lane; at < starts[column + 1]; at += lanes) {
            const double entry = data[at], weighted = weights[rows[at]] * entry;
            sums[0] += weighted;
            sums[1] += weighted * entry;
            sums[2] += values[rows[at]] * entry;
        }
    }
    for (int kind = 0; kind < 3; ++kind) {
        const double total = teams.reduce(sums[kind], Add());
        if (column < p && teams.lane == 0) out[kind * p + column] = total;
    }
}

// Block b writes column `first + b`, times the weights, into row b of a zeroed (blocks, n) array.
template <typename T, typename I>
__global__ void sparse_spread(const T* __restrict__ data, const I* __restrict__ rows,
                              const I* __restrict__ starts, Index first, Index n,
                              const double* __restrict__ weights, double* __restrict__ out) {
    const Index column = first + blockIdx.x;
    for (Index at = (Index)starts[column] + threadIdx.x; at < starts[column + 1]; at += blockDim.x)
        out[blockIdx.x * n + rows[at]] = weights[rows[at]] * data[at];
}
