#pragma once

#include <gtest/gtest.h>

// Runs a suite for each of these values of --device, under that name.
#define NYBBLE_TEST_ON(suite, ...) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(__VA_ARGS__), [](const auto& test) { return test.param; })

#define NYBBLE_TEST_ON_DEVICES(suite) NYBBLE_TEST_ON(suite, "cpu", "cuda", "opencl")
