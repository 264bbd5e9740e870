// The Q of Householder's QR factorization, for a stack of square matrices.
//
// Adjacent reflections are kept as one, I - Y V', where V has their vectors. One kernel finds those
// of a panel of columns, and another applies them. Every sum has a fixed order.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "gpu/vendor.h"

namespace mta::gpu::qr {

constexpr int kPanel = kQrPanel, kPanelThreads = 512;
// So many panels are applied together, as one alone would wait for memory.
constexpr int kWide = 4 * kPanel, kLeastSideForWide = 640;

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];
};

template <class T>
MTA_DEVICE Quad<T>& quad(T* first) {
  return *reinterpret_cast<Quad<T>*>(first);
}

template <class T>
MTA_DEVICE void add_product(Quad<T>& sum, T factor, const Quad<T>& row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = fma(factor, row.at[i], sum.at[i]);
}

// Both pointers are at the panel's diagonal in the first matrix.
template <class T>
struct Panel {
  T *v, *y;
  int side, rows;
  int above;  // Rows that are cleared, for a later product with the earlier panels' reflections.
};

// Solves Y (D + U) = V row by row, where U is the strict upper part of V'V, and D is 1 / tau.
template <class T>
MTA_DEVICE void write_y(T* v, T* y, int side, int rows, Quad<T> (*inner)[kPanel / 4],
                        const T* taus) {
  for (int first = 0; first < rows; first += kPanelThreads) {
    // Within the loop, this also keeps the compiler from loading all of `inner` ahead of it.
    sync_block();
    const int row = first + threadIdx.x;
    if (row >= rows) continue;
    Quad<T> own[kPanel / 4];
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      if (j % 4 == 0) own[j / 4] = quad(v + row * side + j);
      T value = own[j / 4].at[j % 4];
#pragma unroll
      for (int k = 0; k < j; ++k)
        value = fma(-own[k / 4].at[k % 4], inner[j][k / 4].at[k % 4], value);
      own[j / 4].at[j % 4] = taus[j] * value;
      if (j % 4 == 3) quad(y + row * side + j - 3) = own[j / 4];
    }
  }
}

// Replaces a panel by V, and writes Y. Each sweep over the rows applies one reflection, and takes
// the inner products of the next column with all others, from which the next reflection follows.
// A thread has four columns of its rows. The first rows stay in registers, and V is scaled last.
template <class T>
__global__ void __launch_bounds__(kPanelThreads, 1) panel_kernel(const Panel<T> panel) {
  constexpr int kAcross = kPanel / 4, kDown = kPanelThreads / kAcross;
  constexpr int kWarps = kPanelThreads / kShuffleWidth;
  // A thread sweeps a batch of rows with no branch between them, and holds several batches.
  constexpr int kBatch = 16 / sizeof(T), kHeld = 5 * kBatch;
  // Below this, squares that have underflowed would spoil the norm, so the column counts as zero.
  constexpr T kLeastSquare = sizeof(T) == 4 ? 0x1p-85 : 0x1p-900;
  // The first two are doubled, so that a step needs only one barrier.
  __shared__ Quad<T> partial[2][kWarps][kAcross], diagonal_row[2][kAcross];
  __shared__ Quad<T> inner[kPanel][kAcross];
  __shared__ T taus[kPanel];
  const int x = threadIdx.x % kAcross, y = threadIdx.x / kAcross;
  const int lane = threadIdx.x % kShuffleWidth, side = panel.side, rows = panel.rows;
  const size_t matrix = size_t(blockIdx.y) * side * side;
  T *const v = panel.v + matrix, *const other = panel.y + matrix;
  const auto place = [&](T* of, int row) -> Quad<T>& { return quad(of + row * side + 4 * x); };
  const auto load = [&](int row) { return row < rows ? place(v, row) : Quad<T>{}; };
  for (int row = y - panel.above; row < 0; row += kDown) place(v, row) = place(other, row) = {};
  Quad<T> held[kHeld], weights{}, scales{};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = load(y + i * kDown);

  for (int first = 0; first < kPanel; first += 4) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int j = first + e;
      const auto column = [&](const Quad<T>& own, int back) {
        const int source = lane - x + (j - back + kPanel) % kPanel / 4;
        return shuffle(own.at[(e - back + 4) % 4], source);
      };
      Quad<T> dots{};
      const auto sweep = [&](Quad<T>& own, bool is_reflected, bool is_below) {
        const T last = column(own, 1);
        add_product(own, is_reflected ? -last : 0, weights);
        const T next = column(own, 0);
        add_product(dots, is_below ? next : 0, own);
      };
#pragma unroll
      for (int start = 0; start < kHeld; start += kBatch) {
        if (start * kDown >= rows) break;
#pragma unroll
        for (int i = start; i < start + kBatch; ++i) sweep(held[i], i || y >= j, i || y > j);
      }
      for (int start = kHeld * kDown; start < rows; start += kBatch * kDown) {
        Quad<T> loaded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) loaded[i] = load(start + y + i * kDown);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sweep(loaded[i], true, true);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (start + y + i * kDown < rows) place(v, start + y + i * kDown) = loaded[i];
        }
      }
#pragma unroll
      for (T& dot : dots.at) dot += shuffle_down(dot, 16), dot += shuffle_down(dot, 8);
      if (lane < kAcross) partial[e % 2][threadIdx.x / kShuffleWidth][x] = dots;
      if (y == j) diagonal_row[e % 2][x] = held[0];
      sync_block();

      // Each quarter of a warp adds a quarter of the parts.
      dots = {};
#pragma unroll
      for (int i = 0; i < kWarps / 4; ++i)
        add_product(dots, T(1), partial[e % 2][4 * i + lane / kAcross][x]);
#pragma unroll
      for (T& dot : dots.at) dot += shuffle(dot, lane ^ 16), dot += shuffle(dot, lane ^ 8);
      const T below = column(dots, 0), alpha = diagonal_row[e % 2][first / 4].at[e];
      // The sign is LAPACK's, and so is leaving a column alone that has only zeros below.
      const T beta = -copysign(sqrt(fma(alpha, alpha, below)), alpha);
      const bool is_done = below < kLeastSquare;
      const T scale = is_done ? 0 : 1 / (alpha - beta), tau = is_done ? 0 : (beta - alpha) / beta;
      Quad<T> with_vector = diagonal_row[e % 2][x];
      add_product(with_vector, scale, dots);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights.at[i] = 4 * x + i > j ? scale * (tau * with_vector.at[i]) : 0;
        with_vector.at[i] *= scales.at[i];
      }
      if (x == first / 4) scales.at[e] = scale;
      if (y == 0) inner[j][x] = with_vector;
      if (threadIdx.x == 0) taus[j] = tau;
    }
  }

  const auto store = [&](Quad<T> own, int row) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own.at[i] = row > 4 * x + i ? own.at[i] * scales.at[i] : row == 4 * x + i;
    if (row < rows) place(v, row) = own;
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(held[i], y + i * kDown);
  for (int row = y + kHeld * kDown; row < rows; row += kDown) store(place(v, row), row);
  write_y(v, other, side, rows, inner, taus);
}

// C -= Left (Right' C). All three have `rows` rows, and the first two have `width` columns.
template <class T>
struct Reflection {
  T *left, *right, *c;
  int side, rows, width, columns;
};

// How a block divides a reflection of `Width` columns. A thread sums `kOwn` rows of four columns.
template <class T, int Width>
struct Division {
  static constexpr int kThreads = 256, kStrip = Width > kPanel ? 64 : 32, kOwn = 8;
  static constexpr int kDepth = 64 / sizeof(T), kAcross = kStrip / 4, kDown = kThreads / kAcross;
  // Where Right' C has too few elements for all threads, they split its sums.
  static constexpr int kSplits = kDown * kOwn / Width;
};

// A part of a matrix on its way to shared memory, with zeros beyond the matrix's edges.
template <class T, int Threads, int Rows, int Columns>
struct Fetched {
  static constexpr int kCount = Rows * Columns / 4 / Threads;
  Quad<T> quads[kCount];

  MTA_DEVICE void load(T* corner, int side, int rows, int columns) {
    const int first = 4 * threadIdx.x / Columns, column = 4 * threadIdx.x % Columns;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = first + i * (Rows / kCount);
      quads[i] = row < rows && column < columns ? quad(corner + row * side + column) : Quad<T>{};
    }
  }
  MTA_DEVICE void store(Quad<T>* shared) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[threadIdx.x + i * Threads] = quads[i];
  }
};

// A block takes a strip of C's columns, and keeps its part of Right' C in shared memory.
template <class T, int Width, class D = Division<T, Width>>
__global__ void __launch_bounds__(D::kThreads, 2) reflect_kernel(const Reflection<T> given) {
  constexpr int kOwn = D::kOwn, kDepth = D::kDepth, kAcross = D::kAcross, kDown = D::kDown;
  constexpr int kChunk = kDepth * D::kSplits, kChunksInASum = 4;
  __shared__ Quad<T> product[Width * kAcross], tiles[kChunk * (Width / 4 + kAcross)];
  Quad<T>* const of_c = tiles + kChunk * Width / 4;
  const int x = threadIdx.x % kAcross, y = threadIdx.x / kAcross;
  const int side = given.side, rows = given.rows, width = given.width;
  const int columns = given.columns - blockIdx.x * D::kStrip;
  const size_t matrix = size_t(blockIdx.y) * side * side;
  T *const left = given.left + matrix, *const right = given.right + matrix;
  T* const c = given.c + matrix + blockIdx.x * D::kStrip;

  const int split = y * kOwn / Width, first = y * kOwn % Width;
  Quad<T> sums[kOwn] = {};
  Fetched<T, D::kThreads, kChunk, Width> next_right;
  Fetched<T, D::kThreads, kChunk, D::kStrip> next_c;
  next_right.load(right, side, rows, width), next_c.load(c, side, rows, columns);
  for (int end = kChunk; end < rows + kChunk; end += kChunk) {
    next_right.store(tiles), next_c.store(of_c);
    sync_block();
    next_right.load(right + end * side, side, rows - end, width);
    next_c.load(c + end * side, side, rows - end, columns);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int row = split * kDepth + k;
      const Quad<T> own = of_c[row * kAcross + x];
#pragma unroll
      for (int i = 0; i < kOwn / 4; ++i) {
        const Quad<T> factors = tiles[(row * Width + first) / 4 + i];
#pragma unroll
        for (int e = 0; e < 4; ++e) add_product(sums[4 * i + e], factors.at[e], own);
      }
    }
    sync_block();
    // One long sum of like terms would round the same way each time, and cost Q its orthogonality.
    if (end % (kChunksInASum * kChunk) != 0 && end < rows) continue;
    for (int turn = 0; turn < D::kSplits; ++turn) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (split != turn) break;
        Quad<T>& total = product[(first + i) * kAcross + x];
        if (turn || end > kChunksInASum * kChunk) add_product(sums[i], T(1), total);
        total = sums[i], sums[i] = {};
      }
      if (D::kSplits > 1) sync_block();
    }
  }

  Fetched<T, D::kThreads, kDown * kOwn, kDepth> next_left;
  next_left.load(left, side, rows, width);
  for (int top = 0; top < rows; top += kDown * kOwn) {
    const auto is_inside = [&](int i) { return top + y + i * kDown < rows && 4 * x < columns; };
    const auto place = [&](int i) { return c + (top + y + i * kDown) * side + 4 * x; };
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[i] = {};
      if (is_inside(i)) prefetch(place(i));
    }
    for (int start = 0; start < width; start += kDepth) {
      next_left.store(tiles);
      sync_block();
      const bool is_last = start + kDepth == width;
      const int row = top + kDown * kOwn * is_last, column = is_last ? 0 : start + kDepth;
      next_left.load(left + row * side + column, side, rows - row, width - column);
#pragma unroll
      for (int k = 0; k < kDepth / 4; ++k) {
        Quad<T> own[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) own[e] = product[(start + 4 * k + e) * kAcross + x];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          const Quad<T> factors = tiles[(y + i * kDown) * kDepth / 4 + k];
#pragma unroll
          for (int e = 0; e < 4; ++e) add_product(sums[i], factors.at[e], own[e]);
        }
      }
      sync_block();
    }
    // All loads come before the first store, which the compiler may not move them past.
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      Quad<T> old = is_inside(i) ? quad(place(i)) : Quad<T>{};
      add_product(old, T(-1), sums[i]), sums[i] = old;
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (is_inside(i)) quad(place(i)) = sums[i];
    }
  }
}

// An f64 product of the wide kernel would not fit into shared memory.
template <class T>
constexpr int kWidest = sizeof(T) == 4 ? kWide : kPanel;

template <class T, int Width>
const void* reflect_handle() {
  return reinterpret_cast<const void*>(reflect_kernel<T, Width>);
}

template <class T>
const void* panel_handle() {
  return reinterpret_cast<const void*>(panel_kernel<T>);
}

// Calls `launch(kernel, blocks for each matrix, threads, argument)` for each step.
template <class T, class Launch>
void factor(T* v, T* y, T* q, int side, Launch launch) {
  const int group = side < kLeastSideForWide ? kPanel : kWidest<T>;
  // Applies the reflections of the columns [first, last) to the columns [begin, end) of `c`.
  const auto reflect = [&](T* left, T* right, int first, int last, T* c, int begin, int end) {
    if (begin == end) return;
    const int top = first * side, width = last - first;
    Reflection<T> argument{
        left + top + first, right + top + first, c + top + begin, side, side - first, width,
        end - begin};
    const auto run = [&](const void* kernel, auto division) {
      launch(kernel, (end - begin - 1) / division.kStrip + 1, division.kThreads, &argument);
    };
    if (width == kPanel) return run(reflect_handle<T, kPanel>(), Division<T, kPanel>{});
    run(reflect_handle<T, kWidest<T>>(), Division<T, kWidest<T>>{});
  };
  for (int first = 0; first < side; first += group) {
    const int last = std::min(first + group, side);
    for (int at = first; at < last; at += kPanel) {
      Panel<T> argument{v + at * (side + 1), y + at * (side + 1), side, side - at, at - first};
      launch(panel_handle<T>(), 1, kPanelThreads, &argument);
      reflect(v, y, at, at + kPanel, v, at + kPanel, last);
    }
    // The group's Y is each panel's, reflected by the panels before it.
    for (int at = last - kPanel; at > first; at -= kPanel)
      reflect(y, v, at - kPanel, at, y, at, last);
    reflect(v, y, first, last, v, last, side);
  }
  // From the last reflection backwards, each changes only a lower right corner of the identity.
  for (int first = (side - 1) / group * group; first >= 0; first -= group) {
    reflect(y, v, first, std::min(first + group, side), q, first, side);
  }
}

}  // namespace mta::gpu::qr
