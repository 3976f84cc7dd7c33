// Runs CUDA kernels on the CPU, a block at a time. Each thread is a fibre, which runs until it
// reaches a barrier. Turns alternate between launches in ascending and descending order, so that a
// missing barrier changes the answer.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __shared__ static

struct Coordinates {
    unsigned x, y;
};
static Coordinates threadIdx, blockIdx, blockDim, gridDim;

static double __longlong_as_double(long long bits) {
    double value;
    memcpy(&value, &bits, 8);
    return value;
}

static long long __double_as_longlong(double value) {
    long long bits;
    memcpy(&bits, &value, 8);
    return bits;
}

static void atomicAdd(int* target, int value) { *target += value; }

namespace emulator {

const unsigned MOST_THREADS = 256, STACK_BYTES = 1 << 16;
static jmp_buf scheduler, fibres[MOST_THREADS];
static std::function<void()> kernel;
static unsigned finished, started, launches;

// Jumps, since swapcontext would make a system call each time.
__attribute__((noinline)) static void yield() {
    if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibres[thread], 1);
}

static void live() {
    for (;; ++finished) {
        yield();
        kernel();
    }
}

__attribute__((noinline)) static void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = new char[STACK_BYTES];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// False if some threads of a block ended while others waited at a barrier.
static bool run_grid(unsigned wide, unsigned high, unsigned threads) {
    while (started < threads) start(started++);
    gridDim = {wide, high};
    blockDim = {threads, 1};
    const bool backwards = ++launches % 2;
    for (blockIdx.y = 0; blockIdx.y < high; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < wide; ++blockIdx.x) {
            for (finished = 0; !finished;)
                for (unsigned turn = 0; turn < threads; ++turn)
                    resume(backwards ? threads - 1 - turn : turn);
            if (finished < threads) {
                started = 0;
                return false;
            }
        }
    }
    return true;
}

template <typename... Types, size_t... Places>
void call(void (*function)(Types...), void** arguments, std::index_sequence<Places...>) {
    function(*static_cast<Types*>(arguments[Places])...);
}

template <typename... Types>
bool launch(void (*function)(Types...), const unsigned* shape, void** arguments) {
    kernel = [=] { call(function, arguments, std::index_sequence_for<Types...>()); };
    return run_grid(shape[0], shape[1], shape[2]);
}

// Such as "f8* i8 ": NumPy's code for each parameter, with a star for an array.
template <typename Type>
std::string code() {
    using Entry = std::remove_pointer_t<Type>;
    const char* kind = std::is_floating_point_v<Entry> ? "f" : std::is_signed_v<Entry> ? "i" : "u";
    return kind + std::to_string(sizeof(Entry)) + (std::is_pointer_v<Type> ? "* " : " ");
}

template <typename... Types>
const char* signature(void (*)(Types...)) {
    static const std::string text = (code<Types>() + ...);
    return text.c_str();
}

}  // namespace emulator

static void __syncthreads() { emulator::yield(); }
