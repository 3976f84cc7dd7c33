// Top-k with the l0 proximal step, and the bilinear step. Each is one block, so that its search
// needs a single launch and no word from the host. Group g is starts[g]:starts[g + 1].

// The k-th largest of `count` values, none negative, for 1 <= k <= count. Such doubles are ordered
// like their bits, which are settled a byte at a time.
__device__ inline double kth_largest(const double* values, Index count, Index k) {
    __shared__ int histogram[256];
    Index prefix = 0;
    for (int shift = 56; shift >= 0; shift -= 8) {
        for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) histogram[digit] = 0;
        __syncthreads();
        for (Index i = threadIdx.x; i < count; i += blockDim.x) {
            const Index head = __double_as_longlong(fabs(values[i])) >> shift;
            if (head >> 8 == prefix) atomicAdd(&histogram[head & 255], 1);
        }
        __syncthreads();
        int digit = 255;
        while (digit > 0 && histogram[digit] < k) k -= histogram[digit--];
        prefix = prefix << 8 | digit;
        __syncthreads();
    }
    return __longlong_as_double(prefix);
}

// Zero all but the k largest of `count` values. Among those within `tie` of the k-th, relatively,
// the lowest positions stay.
__device__ inline void top_k(double* values, Index count, Index k, double tie) {
    __shared__ int tied[MAX_THREADS];
    if (k >= count) return;
    const double edge = k > 0 ? kth_largest(values, count, k) : infinite();
    const double slack = edge < infinite() ? tie * edge : 0.0;
    // Threads take consecutive runs, so that ties can be counted in order.
    const Index run = (count + blockDim.x - 1) / blockDim.x, start = run * threadIdx.x;
    const Index stop = start + run < count ? start + run : count;
    int above = 0, level = 0;
    for (Index i = start; i < stop; ++i) {
        above += values[i] > edge + slack;
        level += values[i] <= edge + slack && values[i] >= edge - slack;
    }
    tied[threadIdx.x] = level;
    Index room = k - (Index)block_sum(above);
    for (int earlier = 0; earlier < (int)threadIdx.x; ++earlier) room -= tied[earlier];
    for (Index i = start; i < stop; ++i) {
        const bool stays = values[i] > edge + slack || (values[i] >= edge - slack && room-- > 0);
        if (!stays) values[i] = 0;
    }
    __syncthreads();
}

// `lengths` is room for one number for each group.
template <typename T>
__global__ void l0_proximal(const T* vector, const Index* starts, Index groups, Index k,
                            double tie, double* lengths, T* kept, T* directions) {
    for (Index g = threadIdx.x; g < groups; g += blockDim.x) {
        double squared = 0;
        for (Index j = starts[g]; j < starts[g + 1]; ++j) squared += (double)vector[j] * vector[j];
        lengths[g] = sqrt(squared);
    }
    __syncthreads();
    top_k(lengths, groups, k, tie);
    for (Index g = threadIdx.x; g < groups; g += blockDim.x) {
        for (Index j = starts[g]; j < starts[g + 1]; ++j) {
            kept[j] = lengths[g] > 0 ? vector[j] : (T)0;
            directions[j] = lengths[g] > 0 ? vector[j] / lengths[g] : 0.0;
        }
    }
}

// For z = soft(w + h s, h): |z|_1, the gap |z|_1 - z's, and the gap's slope in h.
struct Shrunk {
    double norm, gap, slope;
};

template <typename T>
__device__ Shrunk shrink(const T* w, const T* s, double h, const Index* starts, Index groups,
                         T* z) {
    double norm = 0, gap = 0, slope = 0;
    for (Index g = threadIdx.x; g < groups; g += blockDim.x) {
        double squared = 0, along = 0, sign_squared = 0, share = 0;
        for (Index j = starts[g]; j < starts[g + 1]; ++j) {
            const double sign = s[j], moved = w[j] + h * sign;
            squared += moved * moved;
            along += moved * sign;
            sign_squared += sign * sign;
        }
        const double length = sqrt(squared);
        if (length > h) {
            const double cosine = along / length;
            share = 1 - h / length;
            norm += length - h;
            gap += (length - h) * (1 - cosine);
            slope += 2 * cosine - 1 - sign_squared * share - cosine * cosine * (1 - share);
        }
        for (Index j = starts[g]; j < starts[g + 1]; ++j) z[j] = (w[j] + h * s[j]) * share;
    }
    norm = block_sum(norm);
    gap = block_sum(gap);
    return Shrunk{norm, gap, block_sum(slope)};
}

// Newton's method inside a bracket. All threads hold the same sums, and so branch alike.
template <typename T>
__global__ void bilinear_step(const T* w, const T* s, double v, double ratio, const Index* starts,
                              Index groups, T* z, double* t) {
    double h = 0;
    Shrunk at = shrink(w, s, h, starts, groups, z);
    const bool binds = at.gap > v;
    double lower = 0, upper = ratio * (at.gap - v);
    for (int round = 0; binds && round < 100; ++round) {
        const double excess = ratio * (at.gap - v) - h, step = excess / (1 - ratio * at.slope);
        (excess > 0 ? lower : upper) = h;
        if (fabs(step) <= 1e-14 * h) break;
        h = lower <= h + step && h + step <= upper ? h + step : (lower + upper) / 2;
        at = shrink(w, s, h, starts, groups, z);
    }
    if (threadIdx.x == 0) *t = binds ? at.norm : at.norm - at.gap + v;
}
