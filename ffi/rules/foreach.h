// Written by `make rules` from jax_mta/_foreach/table.py. Do not edit.
// clang-format off
#pragma once

#include "core/portable.h"

namespace mta::ops {

struct ArithmeticTable {
  enum Code {
    kCopy, kZero, kAdd, kSub, kMul, kDiv, kMaximum, kMinimum, kAddcmul, kAddcdiv, kLerp
  };
  static constexpr uint32_t kCodeMask = 15, kScalarY = 32, kScalarZ = 16;

  static MTA_INLINE bool reads([[maybe_unused]] uint32_t code) {
    return code != kZero;
  }

  template <int N, class T>
  static MTA_INLINE void evaluate(uint32_t code, T* x, const T* y, [[maybe_unused]] const T* z,
                                  [[maybe_unused]] T alpha) {
    switch (code) {
      case kCopy: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i]; } break;
      case kZero: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = T(0.0); } break;
      case kAdd: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] + (alpha * y[i]); } break;
      case kSub: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] - (alpha * y[i]); } break;
      case kMul: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] * y[i]; } break;
      case kDiv: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] / y[i]; } break;
      case kMaximum: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = maximum(x[i], y[i]); } break;
      case kMinimum: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = minimum(x[i], y[i]); } break;
      case kAddcmul: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] + (alpha * (y[i] * z[i])); } break;
      case kAddcdiv: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] + (alpha * (y[i] / z[i])); } break;
      case kLerp: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] + (z[i] * (y[i] - x[i])); } break;
    }
  }
};

struct FunctionsTable {
  enum Code {
    kAbs, kAcos, kAsin, kAtan, kCeil, kCos, kCosh, kErf, kErfc, kExp, kExpm1, kFloor, kFrac,
    kLgamma, kLog, kLog10, kLog1P, kLog2, kNeg, kReciprocal, kRound, kSigmoid, kSign, kSin, kSinh,
    kSqrt, kTan, kTanh, kTrunc, kPow, kPowOfBase
  };
  static constexpr uint32_t kCodeMask = 31, kScalarY = 32;

  static MTA_INLINE bool reads([[maybe_unused]] uint32_t code) {
    return true;
  }

  template <int N, class T>
  static MTA_INLINE void evaluate(uint32_t code, T* x, const T* y, [[maybe_unused]] const T* z,
                                  [[maybe_unused]] T alpha) {
    switch (code) {
      case kAbs: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = magnitude(x[i]); } break;
      case kAcos: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::acos(x[i]); } break;
      case kAsin: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::asin(x[i]); } break;
      case kAtan: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::atan(x[i]); } break;
      case kCeil: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::ceil(x[i]); } break;
      case kCos: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::cos(x[i]); } break;
      case kCosh: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::cosh(x[i]); } break;
      case kErf: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::erf(x[i]); } break;
      case kErfc: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::erfc(x[i]); } break;
      case kExp: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::exp(x[i]); } break;
      case kExpm1: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::expm1(x[i]); } break;
      case kFloor: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::floor(x[i]); } break;
      case kFrac: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = x[i] - std::trunc(x[i]); } break;
      case kLgamma: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = log_gamma(x[i]); } break;
      case kLog: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::log(x[i]); } break;
      case kLog10: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::log10(x[i]); } break;
      case kLog1P: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::log1p(x[i]); } break;
      case kLog2: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::log2(x[i]); } break;
      case kNeg: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = -x[i]; } break;
      case kReciprocal: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = T(1.0) / x[i]; } break;
      case kRound: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::rint(x[i]); } break;
      case kSigmoid: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = 1 / (1 + std::exp(-x[i])); } break;
      case kSign: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = sign(x[i]); } break;
      case kSin: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::sin(x[i]); } break;
      case kSinh: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::sinh(x[i]); } break;
      case kSqrt: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = root(x[i]); } break;
      case kTan: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::tan(x[i]); } break;
      case kTanh: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::tanh(x[i]); } break;
      case kTrunc: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::trunc(x[i]); } break;
      case kPow: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::pow(x[i], y[i]); } break;
      case kPowOfBase: MTA_UNROLL for (int i = 0; i < N; ++i) { x[i] = std::pow(y[i], x[i]); } break;
    }
  }
};

}  // namespace mta::ops
