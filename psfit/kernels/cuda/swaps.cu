// Scoring trades on a tableau. A is (capacity, m) and H is (capacity, capacity), both by rows.

// The fall from trading the member in `slot` for `column`; minus infinity if that is singular.
template <typename T>
__device__ double trade_fall(const T* A, const T* H, const T* b, const T* r, const T* d,
                             const T* floors, Index capacity, Index m, Index slot, Index column) {
    const double link = A[slot * m + column], pivot = H[slot * capacity + slot], coef = b[slot];
    const double freed = d[column] + link * link / pivot, pull = r[column] + coef / pivot * link;
    if (!(freed > floors[column])) return -infinite();
    return (pull * pull / freed - coef * coef / pivot) / 2;
}

// Teams take columns, and their lanes share out the members.
template <typename T>
__global__ void trade_gains(const T* A, const T* H, const T* b, const T* r, const T* d,
                            const T* floors, Index capacity, Index m, const Index* slots,
                            Index members, Index lanes, double least, double* gains) {
    const Teams teams(lanes, 0);
    const Index column = (Index)blockIdx.x * teams.count + teams.team;
    double best = -infinite();
    for (Index i = teams.lane; column < m && i < members; i += lanes)
        best = Larger()(trade_fall(A, H, b, r, d, floors, capacity, m, slots[i], column), best);
    best = teams.reduce(best, Larger());
    if (column < m && teams.lane == 0) gains[column] = best > least ? best : -infinite();
}

// The lowest of `count` positions whose score is within `slack` of the largest. For a whole block.
template <typename Score>
__device__ Index first_best(Score score, Index count, double slack) {
    double best = -infinite();
    for (Index i = threadIdx.x; i < count; i += blockDim.x) best = Larger()(score(i), best);
    best = block_max(best);
    Index first = threadIdx.x;
    while (first < count && !(score(first) >= best - slack)) first += blockDim.x;
    return (Index)-block_max(-(double)first);
}

// One block. `out` gets the best trade's fall, column and slot.
template <typename T>
__global__ void best_trade(const T* A, const T* H, const T* b, const T* r, const T* d,
                           const T* floors, Index capacity, Index m, const Index* slots,
                           Index members, const double* gains, double slack, double* out) {
    const Index column = first_best([=](Index j) { return gains[j]; }, m, slack);
    if (column >= m || !(gains[column] > -infinite())) {
        if (threadIdx.x == 0) out[0] = -infinite(), out[1] = out[2] = -1;
        return;
    }
    const auto fall = [=](Index i) {
        return trade_fall(A, H, b, r, d, floors, capacity, m, slots[i], column);
    };
    const Index member = first_best(fall, members, slack);
    if (threadIdx.x == 0) out[0] = fall(member), out[1] = column, out[2] = slots[member];
}
