#pragma once

// The OpenCL 1.2 functions that this back end calls, from the system's ICD loader, which is opened on first use.

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/shared_library.h"

namespace nybble::opencl {

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define NYBBLE_CL_FUNCTION(member, function) decltype(&(function)) member = library[#function]

struct Api {
  SharedLibrary library{"libOpenCL.so.1", "no OpenCL loader is installed"};
  NYBBLE_CL_FUNCTION(platform_ids, clGetPlatformIDs);
  NYBBLE_CL_FUNCTION(platform_info, clGetPlatformInfo);
  NYBBLE_CL_FUNCTION(device_ids, clGetDeviceIDs);
  NYBBLE_CL_FUNCTION(device_info, clGetDeviceInfo);
  NYBBLE_CL_FUNCTION(create_context, clCreateContext);
  NYBBLE_CL_FUNCTION(create_queue, clCreateCommandQueue);
  NYBBLE_CL_FUNCTION(create_buffer, clCreateBuffer);
  NYBBLE_CL_FUNCTION(program_of_source, clCreateProgramWithSource);
  NYBBLE_CL_FUNCTION(program_of_binary, clCreateProgramWithBinary);
  NYBBLE_CL_FUNCTION(build, clBuildProgram);
  NYBBLE_CL_FUNCTION(build_info, clGetProgramBuildInfo);
  NYBBLE_CL_FUNCTION(program_info, clGetProgramInfo);
  NYBBLE_CL_FUNCTION(create_kernel, clCreateKernel);
  NYBBLE_CL_FUNCTION(set_argument, clSetKernelArg);
  NYBBLE_CL_FUNCTION(launch, clEnqueueNDRangeKernel);
  NYBBLE_CL_FUNCTION(read, clEnqueueReadBuffer);
  NYBBLE_CL_FUNCTION(write, clEnqueueWriteBuffer);
  NYBBLE_CL_FUNCTION(read_rectangle, clEnqueueReadBufferRect);
  NYBBLE_CL_FUNCTION(write_rectangle, clEnqueueWriteBufferRect);
  NYBBLE_CL_FUNCTION(fill, clEnqueueFillBuffer);
  NYBBLE_CL_FUNCTION(migrate, clEnqueueMigrateMemObjects);
  NYBBLE_CL_FUNCTION(map, clEnqueueMapBuffer);
  NYBBLE_CL_FUNCTION(unmap, clEnqueueUnmapMemObject);
  NYBBLE_CL_FUNCTION(mark, clEnqueueMarkerWithWaitList);
  NYBBLE_CL_FUNCTION(wait, clWaitForEvents);
  NYBBLE_CL_FUNCTION(flush, clFlush);
  NYBBLE_CL_FUNCTION(finish, clFinish);
  NYBBLE_CL_FUNCTION(release_queue, clReleaseCommandQueue);
  NYBBLE_CL_FUNCTION(release_buffer, clReleaseMemObject);
  NYBBLE_CL_FUNCTION(release_program, clReleaseProgram);
  NYBBLE_CL_FUNCTION(release_kernel, clReleaseKernel);
  NYBBLE_CL_FUNCTION(release_event, clReleaseEvent);
};

const Api& cl();

std::string describe_status(cl_int status);

// Throws a DeviceError that says what could not be done.
void check(cl_int status, std::string_view action);

struct Releaser {
  void operator()(cl_command_queue queue) const { cl().release_queue(queue); }
  void operator()(cl_mem buffer) const { cl().release_buffer(buffer); }
  void operator()(cl_program program) const { cl().release_program(program); }
  void operator()(cl_kernel kernel) const { cl().release_kernel(kernel); }
  void operator()(cl_event event) const { cl().release_event(event); }
};

// The driver keeps an object for as long as queued work needs it.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser>;

// `query` is one of the functions for information, and `subject` its first arguments.
std::string query_text(auto query, auto... subject) {
  size_t size = 0;
  check(query(subject..., 0, nullptr, &size), "answer a query");
  std::string text(size, '\0');
  check(query(subject..., size, text.data(), nullptr), "answer a query");
  return text.substr(0, text.find('\0'));
}

template <typename T>
T query_value(auto query, auto... subject) {
  T value{};
  check(query(subject..., sizeof value, &value, nullptr), "answer a query");
  return value;
}

}  // namespace nybble::opencl
