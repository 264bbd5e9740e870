// The XLA FFI handlers: one for each op of the op table, one for all generated ops, and the QR's.
#include "handler.h"

#include <array>
#include <utility>

#include "call/frame.h"
#include "registry.h"

namespace mta {
namespace {

Queue queue_of(void* stream) { return {stream, 0, {}}; }

Queue queue_of(ffi::ThreadPool& pool) {
  return {nullptr, pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

#if JAX_MTA_GPU
using Context = ffi::PlatformStream<void*>;
using Executor = void*;
#else
using Context = ffi::ThreadPool;
using Executor = ffi::ThreadPool;
#endif

template <class Work>
ffi::Error reporting(const char* op, Work work) {
  const auto error = [&](ffi::ErrorCode code, const std::string& message) {
    return ffi::Error(code, std::string("jax_mta_") + op + ": " + message);
  };
  try {
    const Failure failure = work();
    return failure.empty() ? ffi::Error::Success() : error(ffi::ErrorCode::kInternal, failure);
  } catch (const std::invalid_argument& invalid) {
    return error(ffi::ErrorCode::kInvalidArgument, invalid.what());
  } catch (const std::exception& other) {
    return error(ffi::ErrorCode::kInternal, other.what());
  }
}

// The index after the op table's stands for generated ops.
struct Execute {
  size_t index;

  ffi::Error operator()(Executor executor, ffi::RemainingArgs operands, ffi::RemainingRets results,
                        ffi::Dictionary attributes) const {
    const Stopwatch stopwatch{counters.handler_ns};
    const bool generated = index == kOpCount;
    return reporting(generated ? kGenerated : registry()[index].spec.name, [&] {
      const Queue queue = queue_of(executor);
      OpEntry op = generated ? OpEntry{decode_generated_spec(attributes)} : registry()[index];
      const Call call = decode(op.spec, operands, results, attributes);
      const Failure failure = generated ? load_generated(decode_code(attributes), queue, op) : "";
      return failure.empty() ? run(op, call, queue) : failure;
    });
  }
};

// XLA runs this stage for a whole program before it executes or captures any of it. Loading a
// kernel later could deadlock: the driver waits for running kernels, and a running collective waits
// for other devices.
template <bool Generated>
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  const auto load = [](Executor executor, ffi::RemainingArgs, ffi::RemainingRets,
                       ffi::Dictionary attributes) {
    OpEntry op{};
    return reporting(Generated ? kGenerated : "initialize", [&] {
      const Queue queue = queue_of(executor);
      return Generated ? load_generated(decode_code(attributes), queue, op) : load_built_in(queue);
    });
  };
  static const auto* handler = ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                                   .Ctx<Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(load, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

template <size_t Index>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(Execute{Index}, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

// The first two results are the operands, overwritten. The third is workspace.
ffi::Error factor(Executor executor, ffi::AnyBuffer matrices, ffi::AnyBuffer identities,
                  ffi::Result<ffi::AnyBuffer> vectors, ffi::Result<ffi::AnyBuffer> q,
                  ffi::Result<ffi::AnyBuffer> workspace) {
  return reporting("qr", [&] {
    const auto sizes = matrices.dimensions();
    const ffi::DataType type = matrices.element_type();
    const int64_t side = sizes.size() < 2 ? 0 : sizes.back();
    bool is_valid = (type == ffi::F32 || type == ffi::F64) && side > 0 && side <= kMaxQrSide &&
                    side % kQrPanel == 0 && sizes[sizes.size() - 2] == side &&
                    vectors->untyped_data() == matrices.untyped_data() &&
                    q->untyped_data() == identities.untyped_data();
    for (const ffi::AnyBuffer& other : {identities, *vectors, *q, *workspace}) {
      is_valid &= other.element_type() == type && other.dimensions() == sizes;
    }
    if (!is_valid)
      throw std::invalid_argument("it takes equal stacks of square matrices, in place");
    const QrCall call{vectors->untyped_data(),
                      workspace->untyped_data(),
                      q->untyped_data(),
                      type == ffi::F64 ? DType::kF64 : DType::kF32,
                      matrices.element_count() / (side * side),
                      static_cast<int>(side)};
    return run(call, queue_of(executor));
  });
}

XLA_FFI_Error* handle_qr(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<Context>()
                                   .Arg<ffi::AnyBuffer>()
                                   .Arg<ffi::AnyBuffer>()
                                   .Ret<ffi::AnyBuffer>()
                                   .Ret<ffi::AnyBuffer>()
                                   .Ret<ffi::AnyBuffer>()
                                   .To(factor, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

template <size_t... Indices>
constexpr auto make_handlers(std::index_sequence<Indices...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(Indices)>{handle<Indices>...};
}

}  // namespace

void* handler_of(size_t index) {
  static constexpr auto handlers = make_handlers(std::make_index_sequence<kOpCount + 1>());
  return reinterpret_cast<void*>(handlers.at(index));
}

void* qr_handler() { return reinterpret_cast<void*>(handle_qr); }

void* initializer(bool generated) {
  XLA_FFI_Handler* const handler = generated ? initialize<true> : initialize<false>;
  return JAX_MTA_GPU ? reinterpret_cast<void*>(handler) : nullptr;
}

}  // namespace mta
