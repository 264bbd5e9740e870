// The XLA FFI handlers: one for each op of the op table, and one for all generated ops.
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

template <size_t... Indices>
constexpr auto make_handlers(std::index_sequence<Indices...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(Indices)>{handle<Indices>...};
}

}  // namespace

void* handler_of(size_t index) {
  static constexpr auto handlers = make_handlers(std::make_index_sequence<kOpCount + 1>());
  return reinterpret_cast<void*>(handlers.at(index));
}

void* initializer(bool generated) {
  XLA_FFI_Handler* const handler = generated ? initialize<true> : initialize<false>;
  return JAX_MTA_GPU ? reinterpret_cast<void*>(handler) : nullptr;
}

}  // namespace mta
