#include "base/terminal.h"

#include <gtest/gtest.h>

#include <random>

#include "base/strings.h"

namespace nybble {
namespace {

TEST(Terminal, KeepsTextAndSpellsOutControls) {
  const std::string text = "a\tb\n\u00a0\u00db\u201b\u4e2d\U0001F61B";  // some hold the byte of CSI
  EXPECT_EQ(escape_for_terminal(text), text);
  EXPECT_EQ(escape_for_terminal(std::string("\x1b]0;\a\r\x7f\0", 8)), R"(\x1b]0;\x07\x0d\x7f\x00)");
  EXPECT_EQ(escape_for_terminal("\xc2\x9b \x9b \xc0\x9b \xe0\x82\x9b"), R"(\u009b \x9b \xc0\x9b \xe0\x82\x9b)");
  EXPECT_EQ(escape_controls("\n\t\xc2\x85"), R"(\n\x09\u0085)");
}

TEST(Terminal, NoCutOfAStreamLetsAControlThrough) {
  constexpr std::string_view kBytes = "a[\n\x1b\x7f\xc2\xc2\x80\x9b\x9d\xa0\xe2\xf0";
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string shown;
    for (int pieces = 0; pieces < 4; ++pieces) {
      std::string piece(random() % 4, ' ');
      for (char& byte : piece) byte = kBytes[random() % kBytes.size()];
      shown += escape_for_terminal(piece);
    }
    for (const char* control : {"\x1b", "\x7f", "\xc2\x80", "\xc2\x9b", "\xc2\x9d"})
      ASSERT_EQ(shown.find(control), std::string::npos);
  }
}

}  // namespace
}  // namespace nybble
