// Loads generated code, which is a shared library, from memory.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "core/backend.h"
#include "cpu/isa.h"

namespace mta {
namespace {

bool runs_here(std::string_view target) {
  for (int isa = 0; isa <= static_cast<int>(cpu::best_isa()); ++isa) {
    if (target == cpu::target_of(static_cast<cpu::Isa>(isa))) return true;
  }
  return false;
}

// dlopen knows a library by its path, and descriptors are reused. So each path spells a number.
std::string unique_path(int descriptor, size_t number) {
  std::string path = "/proc/self/fd/";
  for (; number; number /= 2) path += number % 2 ? ".//" : "./";
  return path + std::to_string(descriptor);
}

// dlopen maps a segment without a look at the file's size, and then dies of a bus error.
bool is_cut_short(std::string_view library) {
  const auto read = [&](auto& part, size_t offset) {
    const bool is_there = offset <= library.size() && sizeof(part) <= library.size() - offset;
    return is_there && std::memcpy(&part, library.data() + offset, sizeof(part));
  };
  ElfW(Ehdr) header;
  if (!read(header, 0) || std::memcmp(header.e_ident, ELFMAG, SELFMAG)) return false;
  for (size_t i = 0; i < header.e_phnum; ++i) {
    ElfW(Phdr) segment;
    if (!read(segment, header.e_phoff + i * sizeof(segment))) return true;
    if (segment.p_offset + segment.p_filesz > library.size()) return true;
  }
  return false;
}

// A write that a limit cuts short succeeds. Only the next one says why.
bool write_all(int file, std::string_view bytes) {
  for (ssize_t written = 0; !bytes.empty(); bytes.remove_prefix(written)) {
    if ((written = write(file, bytes.data(), bytes.size())) < 0) return false;
  }
  return true;
}

Failure load_kernel(const Code& code, const void*& kernel) {
  if (!runs_here(code.target)) {
    return "code for " + std::string(code.target) + " does not run on this processor";
  }
  if (is_cut_short(code.bytes)) return "the code is cut short";
  const int file = memfd_create("jax_mta", MFD_CLOEXEC);
  static size_t libraries = 0;
  Failure failure;
  if (file < 0 || !write_all(file, code.bytes)) {
    failure = std::strerror(errno);
  } else {
    const std::string path = unique_path(file, ++libraries);
    void* library = dlopen(path.c_str(), RTLD_NOW);
    kernel = library ? dlsym(library, kSmallKernelName) : nullptr;
    if (!kernel) failure = dlerror();
    // The path differs each time, and a warning is given once only if its text stays the same.
    if (failure.rfind(path + ": ", 0) == 0) failure.erase(0, path.size() + 2);
  }
  if (file >= 0) close(file);
  return failure.empty() ? failure : "the code does not load: " + failure;
}

}  // namespace

Failure load_generated(const Code& code, const Queue&, OpEntry& op) {
  static std::mutex mutex;
  static std::map<std::string, const void*> loaded;
  const std::lock_guard lock(mutex);
  const void*& kernel = loaded[std::string(code.digest)];
  if (!kernel) {
    if (Failure failure = load_kernel(code, kernel); !failure.empty()) return failure;
  }
  op.small = op.large = {kernel, kernel};  // A host kernel reads tables of any size.
  return {};
}

}  // namespace mta
