// The Python face of one back end: handler capsules, and facts about the build and the devices.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "handler.h"
#include "registry.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace mta {
namespace {

nb::dict stages_of(void* handler, bool generated) {
  nb::dict stages;
  stages["execute"] = nb::capsule(handler);
  if (void* const stage = initializer(generated)) stages["initialize"] = nb::capsule(stage);
  return stages;
}

std::map<std::string, nb::object> registrations() {
  std::map<std::string, nb::object> handlers;
  for (size_t i = 0; i <= kOpCount; ++i) {
    const bool generated = i == kOpCount;
    handlers.emplace(generated ? kGenerated : registry()[i].spec.name,
                     stages_of(handler_of(i), generated));
  }
  return handlers;
}

void set_kernel_args(const std::string& mode) {
  static const std::map<std::string, ArgMode> modes{
      {"auto", ArgMode::kAuto}, {"4k", ArgMode::k4K}, {"no-capture", ArgMode::kNoCapture}};
  const auto found = modes.find(mode);
  if (found == modes.end()) {
    throw std::invalid_argument("JAX_MTA_KERNEL_ARGS must be auto, 4k or no-capture, not '" + mode +
                                "'");
  }
  arg_mode = found->second;
}

std::pair<size_t, std::string> arg_size(int ordinal, bool capturing) {
  const ArgSize size = choose_arg_size(describe_device(ordinal).facts, {arg_mode, capturing});
  return {size.bytes, size.reason};
}

}  // namespace
}  // namespace mta

NB_MODULE(JAX_MTA_MODULE, m) {
  using namespace mta;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  m.attr("JAXLIB_VERSION") = JAX_MTA_JAXLIB_VERSION;
  m.attr("BUILD") = JAX_MTA_BUILD;
  m.attr("ALL_OPS") = std::string(JAX_MTA_ALL_OPS " ") + kGenerated;
  m.attr("ELEMENTWISE_CHUNK") = kElementwiseChunk;
  m.attr("REDUCTION_CHUNK") = kReductionChunk;
  m.attr("ROW_PART") = kRowPart;
  m.attr("QR_PANEL") = kQrPanel;
  m.attr("MAX_QR_SIDE") = kMaxQrSide;

  m.def("registrations", registrations, "The FFI handlers of each op, by op and by stage.");
  m.def("qr_registration", [] { return stages_of(qr_handler(), false); }, "The same for the QR.");
  m.def("set_kernel_args", set_kernel_args, "mode"_a);
  m.def("arg_size", arg_size, "ordinal"_a, "capturing"_a, unlocked,
        "The argument bytes for a call of many leaves, and the reason.");
  m.def(
      "table_capacity",
      [](size_t pointers, bool large) {
        return table_capacity(large ? kLargeArgBytes : kSmallArgBytes, pointers);
      },
      "pointers"_a, "large"_a, "How many leaves of that many pointers one table holds.");
  m.def(
      "device_description", [](int ordinal) { return describe_device(ordinal).description; },
      "ordinal"_a, unlocked);
  m.def(
      "device_target",
      [](int ordinal) {
        const Device& device = describe_device(ordinal);
        return std::pair(device.target, device.facts.driver_version);
      },
      "ordinal"_a, unlocked, "What to generate code for, and the driver's version.");
  m.def(
      "device_problem", [](int ordinal) { return describe_device(ordinal).problem; }, "ordinal"_a,
      unlocked, "Why the kernels cannot run on a device; empty if they can.");
  m.def(
      "code_problem",
      [](const std::string& digest, const std::string& target, const nb::bytes& code) {
        OpEntry op{};
        return load_generated({digest, target, {code.c_str(), code.size()}}, {}, op);
      },
      "digest"_a, "target"_a, "code"_a, "Why generated code does not load; empty if it does.");
  m.def(
      "counters",
      [] {
        return std::tuple<uint64_t, uint64_t, uint64_t>(counters.small_launches,
                                                        counters.large_launches, counters.captures);
      },
      "4KB launches, 32KB launches and captured calls so far.");
  m.def(
      "handler_ns", [] { return counters.handler_ns - counters.host_kernel_ns; },
      "The time so far for checking, planning and launching. Read it when no call is running.");
}
