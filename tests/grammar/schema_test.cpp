#include "grammar/scripted_reply.h"
#include "support/expect_error.h"

namespace nybble::test {
namespace {

void check_schema(std::string_view schema, const std::vector<std::string>& replies) {
  SCOPED_TRACE(schema);
  check(schema_spec(schema), replies);
}

std::string repeated(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

// Definitions d0 to d`count`. In `link`, each {0} is a reference to the next one.
std::string chain(std::string_view link, int count) {
  std::string schema = R"({"$ref": "#/$defs/d0", "$defs": {)";
  for (int i = 0; i < count; ++i) {
    const std::string next = fmt::format(R"({{"$ref": "#/$defs/d{}"}})", i + 1);
    schema += fmt::format(R"("d{}": {},)", i, fmt::format(fmt::runtime(link), next));
  }
  return schema + fmt::format(R"("d{}": {{"type": "null"}}}}}})", count);
}

TEST(Schema, StringsAreValidJsonAndUtf8) {
  check_schema(R"({"type": "string"})",
               {R"("a\n\/\u00e9\ud83d\uDE00")", "\"é€😀\"", "\"^\n", R"("\^x)", R"("\ud^c)", R"("\ud83d^")",
                R"("\ud83d\ud^8)", "\"^\x80", "\"^\xC0", "\"^\xF5", "\"\xE0^\x9F", "\"\xED^\xA0", "\"\xF0^\x8F",
                "\"\xF4^\x90", "\"\xC3^\"", "\"^<s>", "\"^</s>", R"(""^ )"});
}

TEST(Schema, LengthsCountCharacters) {
  check_schema(R"({"minLength": 2, "maxLength": 2})",
               {"\"😀é\"", R"("\ud83d\ude00\n")", "\"é^\"", R"("xy^\)", "\"ab\"", "\"^abc"});
  check_schema(R"({"pattern": "^(xy)+$", "minLength": 3, "maxLength": 5})", {R"("xyxy")", R"("xy^")", R"("xyxy^x)"});
}

TEST(Schema, PatternsAndFormats) {
  check_schema(R"({"pattern": "\\d{2}"})", {R"("x12y")", R"("1x2^")"});
  check_schema(R"({"pattern": "^[^a-y\\s]?\"$|^é"})", {R"("z\"")", R"("^b)", R"("^ )", "\"éxx\""});
  check_schema(R"({"format": "date"})", {R"("2024-02-29")", R"("2000-02-29")", R"("1900-02-2^9)", R"("2023-04-3^1)"});
}

TEST(Schema, Numbers) {
  check_schema(R"({"type": "number"})", {"-0.5e+10", "0", "0^1", "1.^</s>", "^+", repeated("1", 20) + "^1", "1e10^0"});
  check_schema(R"({"type": "integer", "minimum": 15, "exclusiveMaximum": 120})",
               {"15", "119", "1^2", "^-", "20^0", "15^."});
  check_schema(R"({"exclusiveMinimum": -1.5, "maximum": 0.25})", {"-1.49", "0.250", "-1.^5", "0.25^1", "-0^</s>"});
  check_schema(R"({"exclusiveMaximum": 1})", {"0." + repeated("9", 16) + "^9"});
  check_schema(R"({"type": "integer", "minimum": 1, "exclusiveMinimum": true, "maximum": 9})", {"2", "^1"});
}

TEST(Schema, Objects) {
  check_schema(R"({"properties": {"x": {}, "y": {"type": "null"}, "z": false}, "required": ["y"]})",
               {R"({"x":[{}],"y":null})", R"({"y":null})", "{^}", R"({"x":1^})", R"({"y":null^,)", R"({"^z)"});
  check_schema(R"({"properties": {"x": {"type": "null"}}, "additionalProperties": {"type": "integer"}})",
               {R"({"x":null,"xx":1,"":2})", R"({"y":1,"x^")", R"({"\u00^7)", R"({"y":^n)", R"({"y":1,^})"});
}

TEST(Schema, Arrays) {
  check_schema(R"({"prefixItems": [{"type": "null"}], "items": {"type": "integer"}, "minItems": 2, "maxItems": 3})",
               {"[null,1]", "[null,1,2]", "[null^]", "[^1", "[null,1,2^,"});
  check_schema(R"({"items": [{"const": 1}], "additionalItems": false})", {"[]", "[1]", "[1^,"});
}

TEST(Schema, WhiteSpaceIsBounded) {
  check_schema("{}", {"{\n    \"x\": [\n\t\t1\n    ]\n}", "[ 1, 2 ]", "^ ", "[ ^ ", "[\n^\n", "[1 ^,", "[]^\n",
                      "[\n" + repeated(" ", 8) + "^ "});
}

TEST(Schema, ListedValues) {
  check_schema(R"({"enum": [1, 12, "x\"", null, {"k": [true]}]})",
               {"1", "12", R"("x\"")", "null", R"({"k": [true]})", "1^3", R"({"k":[^])"});
  check_schema(R"({"type": "string", "enum": ["x", "yy", 1], "minLength": 2, "nullable": true})",
               {R"("yy")", "null", R"("^x)", "^1"});
}

TEST(Schema, AlternativesStayApartUntilTheyDiffer) {
  check_schema(R"({"anyOf": [{"prefixItems": [{"maximum": 5}, {"const": true}]},
                             {"prefixItems": [{"minimum": 5}, {"const": null}]}]})",
               {"[5,true]", "[5,null]", "[4,^n", "[6,^t"});
  check_schema(R"({"allOf": [{"properties": {"x": {"minimum": 2}}}, {"properties": {"x": {"maximum": 3}}}],
                   "required": ["x"]})",
               {R"({"x":2})", R"({"x":^4)", "{^}"});
}

TEST(Schema, OneOfWritesItsDiscriminator) {
  check_schema(R"({"oneOf": [{"type": "object", "properties": {"k": {"const": 1}}}, {"type": "string"},
                             {"type": "object", "properties": {"k": {"enum": [2, 3]}}}]})",
               {R"({"k":1})", R"({"k":3})", R"("")", "{^}"});
}

TEST(Schema, LookAheadsAndAnchors) {
  check_schema(R"({"pattern": "^(?!\\.)(?!.*\\.\\.)[x.]+$"})", {R"("x.x.")", R"("^.)", R"("x.^.)"});
  check_schema(R"({"pattern": "^(?=.*\\d)(?=.{2}$)\\w+"})", {R"("1-")", R"("x1")", R"("x^y)", R"("12^3)"});
  check_schema(R"x({"pattern": "(^|-)x(y|$)"})x", {R"("x")", R"("z-xyz")", R"("zx^")"});
  check_schema(R"({"pattern": "^\\p{Lu}\\P{L}{x}$"})", {R"("Z1{x}")", R"("^z)", R"("Z^Z)"});
  check_schema(R"({"format": "ipv6"})", {R"("::")", R"("1::f:2")", R"("1:2:3:4:5:6:7:8")", R"("1::2:^:)", R"("1:2^")"});
  check_schema(R"({"type": "string", "format": "directory-path"})", {R"("?")"});
}

TEST(Schema, Multiples) {
  check_schema(R"({"type": "integer", "multipleOf": 7, "maximum": 30})", {"0", "-700", "28", "2^2", "-1^</s>"});
  check_schema(R"({"multipleOf": 0.25})", {"3", "-0.5", "1.750", "1.2^</s>", "1.^3", "0.25^1", "1^e"});
  check_schema(R"({"enum": [3, 4.5, 5], "multipleOf": 1.5})", {"3", "4.5", "^5"});
}

TEST(Schema, KeysAndTheirCount) {
  check_schema(R"({"patternProperties": {"^x": {"type": "null"}, "y$": {"const": 1}}, "properties": {"x1": {}}})",
               {R"({"x1":null,"zy":1,"x":null})", R"({"x1":^1)", R"({"z^")", R"({"xy^")"});
  check_schema(R"({"propertyNames": {"enum": ["x", "y", "z"]}, "minProperties": 2, "maxProperties": 2})",
               {R"({"x":1,"z":2})", R"({"^z)", R"({"x":1^})", R"({"x":1,"^x)", R"({"x":1,"y":2^,)"});
  check_schema(R"({"propertyNames": {"maxLength": 1}, "minProperties": 1})", {R"({"x":1,"y":2})", "{^}", R"({"x^y)"});
  check_schema(R"({"properties": {"x": {}, "y": {}}, "dependentRequired": {"x": ["y"]}})",
               {"{}", R"({"y":1})", R"({"x":1,"y":1})", R"({"x":1^})"});
}

TEST(Schema, Sets) {
  check_schema(R"({"items": {"items": {"type": "string"}, "uniqueItems": true}})",
               {R"([["x","xy","", "\n"],["x"]])", R"([["x","y","x^")", R"([["","^")", R"([["\^u)", R"([["\^/)"});
  check_schema(R"({"items": {"type": "integer"}, "uniqueItems": true})",
               {"[1,12,-1,0]", "[1,2,1^]", "[1,1^,", "[1,1^ ", "[0,^0"});
  check_schema(R"({"items": {"pattern": "^[xy][12]$"}, "uniqueItems": true})",
               {R"(["x1","x^1)", R"(["x1","x2", "^x)", R"(["x1","y2","y1","x2"^,)", R"(["y1","x1"])"});
  check_schema(R"({"items": {"type": "integer", "minimum": -1, "maximum": 1}, "uniqueItems": true})",
               {"[-1,0,1]", "[-1,^-", "[0,1,-1^,"});
  check_schema(R"({"items": {"type": ["number", "null"]}, "uniqueItems": true})",
               {"[1.0,1.05,null]", "[1^,", "[1.50^]", "[0.5,0.5^]", "[-0.0^]", "[null,^n"});
  check_schema(R"({"items": {"enum": ["x", "y", 1]}, "uniqueItems": true})",
               {R"([1,"y","x"])", "[]", "[1,^1", R"(["x","^x)", R"([1,"y","x"^,)"});
}

TEST(Schema, Negations) {
  check_schema(R"({"type": ["string", "integer"], "not": {"enum": ["no", 12]}})",
               {R"("not")", R"("no^")", "120", "1", "12^</s>"});
  check_schema(R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", {"1.5", "1^</s>", "1.0^</s>"});
  check_schema(R"({"properties": {"x": {}, "y": {}}, "oneOf": [{"required": ["x"]}, {"required": ["y"]}]})",
               {R"({"x":1})", R"({"y":1})", "{^}", R"({"x":1^,)"});
  check_schema(R"({"type": "integer", "if": {"minimum": 10}, "then": {"multipleOf": 10}, "else": {"minimum": 5}})",
               {"7", "30", "4^</s>", "11^</s>"});
}

TEST(Schema, AmbiguousRecursionEndsAtTheNestingLimit) {
  check_schema(R"({"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "maxItems": 5}]})",
               {repeated("[", 64) + repeated("]", 64), repeated("[", 64) + "^["});
}

TEST(Schema, LongCountedValuesOutlastTheCaches) {
  check_schema(R"({"items": {"maxLength": 3000}})",
               {"[\"" + repeated("x", 3000) + "\"]", "[\"" + repeated("x", 3000) + "^x"});
}

TEST(Schema, ErrorsNameThePlace) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"properties": {"x": {"contains": {}}}})", "schema.properties.x.contains is not supported"},
      {R"({"anyOf": [{}, {"uniqueItems": true, "items": {"type": "object"}}]})",
       "schema.anyOf[1].uniqueItems is supported only"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "integer"}]})", "schema cannot be satisfied"},
      {R"({"uniqueItems": true, "minItems": 3, "items": {"type": "boolean"}})", "schema cannot be satisfied"},
      {R"({"multipleOf": 0})", "schema.multipleOf must be"},
      {R"({"multipleOf": 1e300})", "schema.multipleOf is where the schema is too large"},
      {R"({"minProperties": 2})", "minProperties that needs two"},
      {R"({"not": {"$ref": "#"}})", "cycle of $ref"},
      {R"({"pattern": "(?<=x)y"})", "schema.pattern has a look-behind"},
      {R"({"pattern": "\\p{Han}"})", "no general category"},
      {R"({"type": "int"})", "schema.type must be"},
      {R"({"maxItems": -1})", "schema.maxItems must be"},
      {R"({"items": 3})", "schema.items must be a schema"},
      {R"({"$ref": "#/$defs/x"})", "schema.$ref points at nothing"},
      {R"({"$ref": "other.json"})", "schema.$ref is not supported"},
      {R"({"anyOf": [{"type": "null"}, {"$ref": "#"}]})", "cycle of $ref"},
      {R"({"properties": {"x": {"$ref": "#"}}, "required": ["x"]})", "cannot be satisfied"},
      {R"({"items": {"type": "integer", "minimum": 1.2, "maximum": 1.8}, "minItems": 1})", "schema.items cannot be"},
      {R"({"required": ["x"], "additionalProperties": false})", "cannot be satisfied"},
      {R"({"enum": []})", "schema cannot be satisfied"},
      {R"({"pattern": "x.{40}$"})", "schema.pattern is where the schema is too large"},
      {chain(R"({{"anyOf": [{0}, {0}]}})", 30), "more than 1024 alternatives"},
      {R"({"anyOf": [)" + repeated(R"({"pattern": "x"},)", 17) + "false]}", "more than 16 alternatives with a pattern"},
      {chain(R"({{"allOf": [{0}, {0}]}})", 30), "too large"},
      {chain(R"({{"items": {0}, "minItems": 1}})", 3000), "64 levels of nesting"},
  };
  for (const auto& entry : cases) EXPECT_ERROR(compile(schema_spec(entry.first)), entry.second);
}

}  // namespace
}  // namespace nybble::test
