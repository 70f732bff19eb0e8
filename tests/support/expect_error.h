#pragma once

#include <gmock/gmock.h>

#include "base/error.h"

// Expects that `statement` throws an Error whose message holds `text`.
#define EXPECT_ERROR(statement, text) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<::nybble::Error>(::testing::HasSubstr(text)))
