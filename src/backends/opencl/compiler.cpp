#include "backends/opencl/compiler.h"

#include <array>
#include <atomic>
#include <filesystem>

#include "backends/opencl/sources.h"
#include "base/files.h"
#include "base/log.h"
#include "base/machine.h"
#include "ops/device_error.h"

namespace nybble::opencl {
namespace {

namespace fs = std::filesystem;

std::string digest_of(std::string_view bytes) { return fmt::format("{:016x}", std::hash<std::string_view>()(bytes)); }

// A file holds all that its program was made from, the binary, and the binary's digest: a driver may crash on a
// damaged one. Any file can be made again, so one that cannot be read or written is no error.
class CacheFile {
 public:
  explicit CacheFile(std::string recipe) : recipe_(std::move(recipe)) {}

  std::optional<std::string> read() const {
    try {
      const std::string content = read_file(path());
      const size_t extra = recipe_.size() + digest_of("").size();
      if (content.size() <= extra || !content.starts_with(recipe_)) return std::nullopt;
      std::string binary = content.substr(recipe_.size(), content.size() - extra);
      return content.ends_with(digest_of(binary)) ? std::optional(std::move(binary)) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void write(const std::string& binary) const {
    static std::atomic_flag has_failed;
    try {
      fs::create_directories(path().parent_path());
      AtomicFile file(path());
      file.write(recipe_ + binary + digest_of(binary));
      file.commit();
    } catch (const std::runtime_error& error) {
      if (!has_failed.test_and_set()) notice("OpenCL programs will be compiled at every start: {}", error.what());
    }
  }

 private:
  fs::path path() const { return cache_home() / "nybble/opencl" / digest_of(recipe_); }

  std::string recipe_;
};

std::string binary_of(cl_program program) {
  std::string binary(query_value<size_t>(cl().program_info, program, CL_PROGRAM_BINARY_SIZES), '\0');
  std::array places = {binary.data()};
  check(cl().program_info(program, CL_PROGRAM_BINARIES, sizeof places, static_cast<void*>(places.data()), nullptr),
        "hand over a program");
  return binary;
}

}  // namespace

Compiler& Compiler::of(const DeviceFacts& device) {
  static std::mutex mutex;
  static auto& compilers = *new std::map<cl_device_id, Compiler*>;
  const std::scoped_lock lock(mutex);
  Compiler*& compiler = compilers[device.id];
  if (compiler == nullptr) compiler = new Compiler(device);
  return *compiler;
}

Compiler::Compiler(const DeviceFacts& device) : device_(device) {
  const std::array<cl_context_properties, 3> properties = {CL_CONTEXT_PLATFORM,
                                                           reinterpret_cast<cl_context_properties>(device.driver), 0};
  cl_int status = CL_SUCCESS;
  context_ = cl().create_context(properties.data(), 1, &device.id, nullptr, nullptr, &status);
  check(status, "open " + device.found.platform.name);
}

cl_program Compiler::program(std::string_view kernel, const std::string& defines, const Extensions& extensions,
                             const std::string& given_source) {
  const Platform& platform = device_.found.platform;
  // Integer dot products have a plain form too, for tests on devices that lack them.
  const bool is_newer = extensions.sub_groups || platform.extensions.integer_dots;
  // Some compilers print a count of their warnings.
  const std::string options =
      fmt::format("-w -cl-std={} -DSUB_GROUPS={:d} -DHALVES={:d} {}{}{}", is_newer ? device_.newest_language : "CL1.2",
                  extensions.sub_groups, extensions.halves, device_.is_gpu ? "" : "-DON_CPU ",
                  device_.divides_exactly ? "-cl-fp32-correctly-rounded-divide-sqrt -DEXACT_DIVISION=1 " : "", defines);
  const std::scoped_lock lock(mutex_);
  Owned<cl_program>& program = programs_[fmt::format("{} {} {}", kernel, options, digest_of(given_source))];
  if (program) return program.get();
  const std::string source = given_source.empty() ? source_of(kernel) : given_source;
  const CacheFile file(fmt::format("{}\n{}\n{}\n{}", platform.driver, platform.name, options, source));
  if (const std::optional<std::string> binary = file.read()) program = load(*binary, options);
  if (!program) {
    program = compile(kernel, source, options);
    file.write(binary_of(program.get()));
  }
  return program.get();
}

Owned<cl_program> Compiler::load(const std::string& binary, const std::string& options) const {
  const size_t size = binary.size();
  const auto* bytes = reinterpret_cast<const unsigned char*>(binary.data());
  Owned<cl_program> program(cl().program_of_binary(context_, 1, &device_.id, &size, &bytes, nullptr, nullptr));
  if (program && cl().build(program.get(), 1, &device_.id, options.c_str(), nullptr, nullptr) != CL_SUCCESS)
    program.reset();
  return program;
}

Owned<cl_program> Compiler::compile(std::string_view kernel, const std::string& source,
                                    const std::string& options) const {
  constexpr size_t kLongestLog = 2000;
  const char* text = source.c_str();
  cl_int status = CL_SUCCESS;
  Owned<cl_program> program(cl().program_of_source(context_, 1, &text, nullptr, &status));
  check(status, "take a program");
  status = cl().build(program.get(), 1, &device_.id, options.c_str(), nullptr, nullptr);
  if (status == CL_SUCCESS) return program;
  throw DeviceError(
      fmt::format("{} could not compile {} with {}: {}: {}", device_.found.platform.driver, kernel, options,
                  describe_status(status),
                  query_text(cl().build_info, program.get(), device_.id, CL_PROGRAM_BUILD_LOG).substr(0, kLongestLog)));
}

}  // namespace nybble::opencl
