#pragma once

#include "core/op.h"
#include "rules/foreach.h"

namespace mta::ops {

// The functions of one operand, and powers. The flags hold the operation's code, and say whether y
// is a scalar.
struct Functions : Elementwise, FunctionsTable {
  static constexpr int kArrays = 2;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;

  template <class T>
  struct Scalars {
    T y, z, alpha;
  };

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes codes, T (&tile)[kArrays][N]) {
    const uint32_t flags = codes.flags();
    if (flags & kScalarY) fill(tile[1], s.y);
#if MTA_ON_DEVICE
    // Fully unrolled, these functions would take minutes to compile. Registers cannot be indexed,
    // so the tile turns past its first few elements.
    constexpr int kTurn = sizeof(T) == 4 && N % 4 == 0 ? 4 : 1;
#pragma unroll 1
    for (int done = 0; done < N; done += kTurn) {
      T results[kTurn];
      MTA_UNROLL
      for (int i = 0; i < kTurn; ++i) results[i] = tile[0][i];
      evaluate<kTurn, T>(flags & kCodeMask, results, tile[1], nullptr, 0);
      MTA_UNROLL
      for (int i = kTurn; i < N; ++i) {
        tile[0][i - kTurn] = tile[0][i], tile[1][i - kTurn] = tile[1][i];
      }
      MTA_UNROLL
      for (int i = 0; i < kTurn; ++i) tile[0][N - kTurn + i] = results[i];
    }
#else
    evaluate<N, T>(flags & kCodeMask, tile[0], tile[1], nullptr, 0);
#endif
  }
};

}  // namespace mta::ops
