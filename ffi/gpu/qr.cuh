// The Q of Householder's QR factorization, for a stack of square matrices.
//
// Adjacent reflections are kept as one, I - Y V', where V has their vectors. One kernel finds those
// of a panel of columns, and another applies them. Every sum has a fixed order.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "gpu/vendor.h"

namespace mta::gpu::qr {

constexpr int kPanel = kQrPanel, kPanelThreads = kPanel * kPanel;
static_assert(kPanel == kShuffleWidth, "a panel has a lane for each column");
// So many panels are applied together, as one alone would wait for memory.
constexpr int kWide = 4 * kPanel, kLeastSideForWide = 640;
constexpr int kStrip = 64, kReflectThreads = 256;

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];
};

template <class T>
MTA_DEVICE Quad<T>& quad(T* first) {
  return *reinterpret_cast<Quad<T>*>(first);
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
MTA_DEVICE void write_y(T* v, T* y, int side, int rows, T (*inner)[kPanel], const T* taus) {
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
      for (int k = 0; k < j; ++k) value = fma(-own[k / 4].at[k % 4], inner[j][k], value);
      own[j / 4].at[j % 4] = taus[j] * value;
      if (j % 4 == 3) quad(y + row * side + j - 3) = own[j / 4];
    }
  }
}

// Replaces a panel by V, and writes Y. Each sweep over the rows applies one reflection, and takes
// the inner products of the next column with all others, from which the next reflection follows.
template <class T>
__global__ void __launch_bounds__(kPanelThreads, 1) panel_kernel(const Panel<T> panel) {
  constexpr int kHeld = 32 / sizeof(T), kInFlight = 32 / sizeof(T);  // Rows for each thread.
  // Below this, squares that have underflowed would spoil the norm, so the column counts as zero.
  constexpr T kLeastSquare = sizeof(T) == 4 ? T(0x1p-85) : T(0x1p-900);
  __shared__ T partial[kPanel][kPanel], diagonal_row[kPanel], keeps[kPanel], weights[kPanel];
  alignas(16) __shared__ T inner[kPanel][kPanel];
  __shared__ T taus[kPanel];
  const int lane = threadIdx.x % kPanel, group = threadIdx.x / kPanel;
  const int side = panel.side, rows = panel.rows, count = rows / kPanel, step = kPanel * side;
  const size_t matrix = size_t(blockIdx.y) * side * side;
  T* const own = panel.v + matrix + group * side + lane;
  for (int i = 1; i <= panel.above / kPanel; ++i) {
    own[-i * step] = (panel.y + matrix)[group * side + lane - i * step] = 0;
  }
  T held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = i < count ? own[i * step] : 0;

  T keep = 1, weight = 0;
  for (int j = 0;; ++j) {
    const auto reflected = [&](T x) { return fma(-shuffle(x, (j - 1) & 31), weight, x * keep); };
    const T first = reflected(held[0]), beside = shuffle(first, j & 31);
    if (group >= j) held[0] = first;
    T dot = group > j ? first * beside : 0;
    const auto sweep = [&](T& x) { x = reflected(x), dot = fma(x, shuffle(x, j & 31), dot); };
#pragma unroll
    for (int i = 1; i < kHeld; ++i) {
      if (i < count) sweep(held[i]);
    }
    for (int start = kHeld; start < count; start += kInFlight) {
      T loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i < count) loaded[i] = own[(start + i) * step];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (start + i < count) sweep(loaded[i]), own[(start + i) * step] = loaded[i];
      }
    }
    if (j == kPanel) break;

    partial[group][lane] = dot;
    if (group == j) {
      diagonal_row[lane] = first;
      if (lane >= j) held[0] = lane == j;  // Nothing needs R.
    }
    sync_block();
    if (group == 0) {
      T sums[4] = {};
#pragma unroll
      for (int i = 0; i < kPanel; ++i) sums[i % 4] += partial[i][lane];
      const T total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      const T below = shuffle(total, j), alpha = diagonal_row[j];
      // The sign is LAPACK's, and so is leaving a column alone that has only zeros below.
      const T beta = -copysign(sqrt(fma(alpha, alpha, below)), alpha);
      const bool is_done = below < kLeastSquare;
      const T scale = is_done ? 0 : 1 / (alpha - beta), tau = is_done ? 0 : (beta - alpha) / beta;
      const T with_vector = fma(scale, total, diagonal_row[lane]);
      inner[j][lane] = with_vector;
      keeps[lane] = lane == j ? scale : 1;
      weights[lane] = lane > j ? scale * (tau * with_vector) : 0;
      if (lane == 0) taus[j] = tau;
    }
    sync_block();
    keep = keeps[lane], weight = weights[lane];
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (i < count) own[i * step] = held[i];
  }
  write_y(panel.v + matrix, panel.y + matrix, side, rows, inner, taus);
}

// C -= Left (Right' C). All three have `rows` rows, and the first two have `width` columns.
template <class T>
struct Reflection {
  T *left, *right, *c;
  int side, rows, width, columns;
};

// A part of a matrix on its way to shared memory, with zeros beyond the matrix's edges.
template <class T, int Rows, int Columns>
struct Fetched {
  static constexpr int kCount = Rows * Columns / 4 / kReflectThreads;
  Quad<T> quads[kCount];

  MTA_DEVICE void load(T* corner, int side, int rows, int columns) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = 4 * (threadIdx.x + i * kReflectThreads);
      const int row = index / Columns, column = index % Columns;
      quads[i] = {};
      if (row < rows && column < columns) quads[i] = quad(corner + row * side + column);
    }
  }
  MTA_DEVICE void store(T* shared) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      quad(shared + 4 * (threadIdx.x + i * kReflectThreads)) = quads[i];
  }
};

template <class T>
MTA_DEVICE void add_product(Quad<T>& sum, T factor, const Quad<T>& row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = fma(factor, row.at[i], sum.at[i]);
}

// A block takes a strip of C's columns, and keeps its part of Right' C in shared memory.
template <class T, int Width>
__global__ void __launch_bounds__(kReflectThreads, 2) reflect_kernel(const Reflection<T> given) {
  constexpr int kDepth = Width == kPanel ? 32 : 16, kAcross = kStrip / 4;
  constexpr int kDown = kReflectThreads / kAcross, kOwn = Width / kDown;
  alignas(32) __shared__ T product[Width * kStrip], of_factor[Width * kDepth],
      of_c[kDepth * kStrip];
  const int x = threadIdx.x % kAcross * 4, y = threadIdx.x / kAcross;
  const int side = given.side, rows = given.rows, width = given.width;
  const int columns = given.columns - blockIdx.x * kStrip;
  const size_t matrix = size_t(blockIdx.y) * side * side;
  T *const left = given.left + matrix, *const right = given.right + matrix;
  T* const c = given.c + matrix + blockIdx.x * kStrip;

  Quad<T> sums[kOwn] = {};
  Fetched<T, kDepth, Width> next_right;
  Fetched<T, kDepth, kStrip> next_c;
  next_right.load(right, side, rows, width), next_c.load(c, side, rows, columns);
  for (int end = kDepth; end <= rows; end += kDepth) {
    next_right.store(of_factor), next_c.store(of_c);
    sync_block();
    next_right.load(right + end * side, side, rows - end, width);
    next_c.load(c + end * side, side, rows - end, columns);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const Quad<T> row = quad(of_c + k * kStrip + x);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) add_product(sums[i], of_factor[k * Width + y * kOwn + i], row);
    }
    sync_block();
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) quad(product + (y * kOwn + i) * kStrip + x) = sums[i];

  Fetched<T, Width, kDepth> next_left;
  next_left.load(left, side, rows, width);
  for (int top = 0; top < rows; top += Width) {
    Quad<T> olds[kOwn];
    const auto is_inside = [&](int i) { return top + y + i * kDown < rows && x < columns; };
    const auto place = [&](int i) -> Quad<T>& {
      return quad(c + (top + y + i * kDown) * side + x);
    };
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sums[i] = {};
      if (is_inside(i)) olds[i] = place(i);
    }
    for (int start = 0; start < width; start += kDepth) {
      next_left.store(of_factor);
      sync_block();
      const bool is_last = start + kDepth == width;
      const int row = top + Width * is_last, column = is_last ? 0 : start + kDepth;
      next_left.load(left + row * side + column, side, rows - row, width - column);
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const Quad<T> own = quad(product + (start + k) * kStrip + x);
#pragma unroll
        for (int i = 0; i < kOwn; ++i)
          add_product(sums[i], of_factor[(y + i * kDown) * kDepth + k], own);
      }
      sync_block();
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (is_inside(i)) add_product(olds[i], T(-1), sums[i]), place(i) = olds[i];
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
    const void* kernel =
        width == kPanel ? reflect_handle<T, kPanel>() : reflect_handle<T, kWidest<T>>();
    launch(kernel, (end - begin + kStrip - 1) / kStrip, kReflectThreads, &argument);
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
