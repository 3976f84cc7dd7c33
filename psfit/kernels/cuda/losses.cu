// Value, slope and curvature of each row's loss, as the three rows of `out`.

template <typename T>
__global__ void logistic_rows(const T* __restrict__ y, const T* __restrict__ eta, Index n,
                              T* __restrict__ out) {
    const Index row = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n) return;
    // In terms of exp(-|eta|), nothing overflows and small slopes keep all their digits.
    const double sign = 1.0 - 2.0 * y[row], wrong = sign * eta[row];
    const double odds = exp(-fabs(wrong)), likelier = 1 / (1 + odds), rarer = odds * likelier;
    out[row] = log1p(odds) + (wrong > 0 ? wrong : 0.0);
    out[n + row] = sign * (wrong > 0 ? likelier : rarer);
    out[2 * n + row] = rarer * likelier;
}
