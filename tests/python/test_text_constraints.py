"""Answers held to a regex, a grammar or a structural tag, against Python's `re` and a grammar's own sentences."""

import itertools
import json
import random
import re

import jsonschema
import pytest
from test_grammar import Driver, random_pattern, start_driver, takes
from test_tool_calls import small_vocabulary


@pytest.fixture(scope="module")
def driver(programs, tmp_path_factory):
    folder = small_vocabulary(tmp_path_factory.mktemp("vocabulary"), ["<|mark|>"])
    with start_driver(programs) as process:
        yield Driver(process, folder, "<|endoftext|>")


def walks(driver, count):
    return [bytes(driver.ask(walk=seed)["bytes"]).decode() for seed in range(count)]


def check(driver, form, taken, refused):
    driver.ask(**form)
    assert [text for text in taken + refused if takes(driver, text)] == taken


def test_random_regexes_match_whole_as_in_python(driver):
    rng = random.Random(2)
    for pattern in (random_pattern(rng) for _ in range(60)):
        error = driver.try_to_ask(regex=pattern).get("error")
        assert error is None or "cannot be satisfied" in error, pattern
        for text in ("".join(rng.choices("aabbc", k=rng.randint(0, 4))) for _ in range(6)):
            assert (error is None and takes(driver, text)) == bool(re.fullmatch(pattern, text)), (pattern, text)


@pytest.mark.parametrize(
    "pattern", [r"[^\x00-\x7f]{1,6}", r"(?i)straße|é[a-c]+", r"(?s).{3}", r"a(?i:b[^é])c", r'"\\\n[😀-😏]']
)
def test_walks_match_the_regex(driver, pattern):
    driver.ask(regex=pattern)
    assert all(re.fullmatch(pattern, text) for text in walks(driver, 20))


def test_ranges_of_characters_end_where_they_say(driver):
    rng = random.Random(1)
    borders = [0x7F, 0x80, 0xBF, 0x7FF, 0x800, 0xFFF, 0x1040, 0xD7FE, 0xE001, 0xFFFF, 0x10000, 0x40FC0, 0x10FFFE]
    for first, last in (sorted(rng.sample(borders, 2)) for _ in range(12)):
        driver.ask(regex=f"[\\U{first:08x}-\\U{last:08x}]")
        for code in (border + step for border in borders for step in (-1, 0, 1)):
            assert takes(driver, chr(code)) == (first <= code <= last)


def test_flags(driver):
    check(driver, {"regex": "(?i)é[a-c][^x]"}, ["ÉBy", "éaY"], ["éaX", "eay"])
    check(driver, {"regex": "a(?i:b)c."}, ["aBcd"], ["Abcd", "abCd", "abc\n"])


def sentences(rules, longest):
    """Of the first rule, whose parts are letters and the numbers of rules."""
    known = [set() for _ in rules]
    while True:
        before = [len(own) for own in known]
        for own, branches in zip(known, rules, strict=True):
            for branch in branches:
                texts = {""}
                for part, suffix in branch:
                    words = known[part] if isinstance(part, int) else {part}
                    for turn in range(longest if suffix in ("*", "+") else 1):
                        longer = {text + word for text in texts for word in words if len(text + word) <= longest}
                        texts = longer | (texts if turn or suffix in ("*", "?") else set())
                own |= texts
        if before == [len(own) for own in known]:
            return known[0]


@pytest.mark.parametrize(("root", "sign"), [("root", " ::="), ("start", ":")])
def test_random_grammars_take_their_sentences_alone(driver, root, sign):
    """Most are ambiguous or left-recursive, or have empty rules or ones that never end."""
    rng, names = random.Random(root), [root, "x", "y"]
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("ab", repeat=size)]

    def branch():
        parts = rng.choices(["a", "b", "ab", 0, 1, 2], k=rng.randint(0, 3))
        return [(part, rng.choice(["", "", "", "", "*", "+", "?"])) for part in parts]

    def spelled(branch):
        return " ".join((names[part] if isinstance(part, int) else f'"{part}"') + suffix for part, suffix in branch)

    for _ in range(40):
        rules = [[branch() for _ in range(rng.randint(1, 3))] for _ in names]
        grammar = "\n".join(
            f"{name}{sign} " + " | ".join(map(spelled, own)) for name, own in zip(names, rules, strict=True)
        )
        error = driver.try_to_ask(grammar=grammar).get("error")
        assert error is None or "cannot be satisfied" in error, grammar
        assert {text for text in texts if error is None and takes(driver, text)} == sentences(rules, 4), grammar


EBNF = r"""
# A comment, and a rule on several lines.
root ::= "SELECT " column-name ("," [ \t]? column-name){0,2}
         ( " -- " [^\n\]]* )?
column-name ::= [a-z_] [a-z0-9_]{,3} | "\"" . "\x22" | "\u00e9"
"""
LARK = r"""
// A comment.
?start: sum
?sum: product | sum "+" product -> add
?product.2: atom
    | product ("*" | "/") atom
atom: NUMBER | NAME ["(" sum ")"] | "pi"i | CODE
CODE: "#" ("A".."C")~2..3 /[x\/]/i
%import common.NUMBER
%import common.CNAME -> NAME
%import common (WS_INLINE, DIGIT)
%ignore WS_INLINE
"""


def test_the_two_notations(driver):
    taken = ["SELECT a", 'SELECT ab_1, "\n",é -- any']
    for text in [EBNF, "\ufeff" + EBNF.replace("\n", "\r\n")]:
        check(driver, {"grammar": text}, taken, ["SELECT abcde", "SELECT a,b,c,d", "SELECT a -- ]", "SELECT "])
    check(driver, {"grammar": LARK}, [" 1.5e3 * f (2+PI) ", "#AB/+#CCCX"], ["1 2", "#A Bx", "#Ax", "f(", "1\n"])


def test_long_and_deep_answers(driver):
    """Each needs more states than the matcher keeps."""
    check(
        driver,
        {"grammar": 'root ::= "{" root "}" | "[" root "]" | "x"'},
        ["{[" * 600 + "x" + "]}" * 600],
        ["{" * 900 + "x" + "}" * 899],
    )
    check(driver, {"grammar": 'root ::= "~" root | ""'}, ["~" * 3000], [])
    tag = {"begin": "<a>", "schema": {"items": {"const": 1}, "maxItems": 900}, "end": "</a>"}
    lists = ["<a>[" + ",".join("1" * count) + "]</a>." for count in (900, 901)]
    check(driver, {"structural_tag": {"structures": [tag], "triggers": ["<a"]}}, lists[:1], lists[1:])


PIER = {"type": "object", "properties": {"pier": {"enum": [1, 2]}, "why": {"maxLength": 3}}, "required": ["pier"]}


def tag(name, content=None, end="</f>"):
    return {
        "type": "tag",
        "begin": f"<f={name}>",
        "content": content or {"type": "json_schema", "json_schema": PIER},
        "end": end,
    }


def test_triggered_tags(driver):
    call, other = '<f=a>{"pier": 1}</f>', "<f=b>any < text</f>"
    older = {"structures": [{"begin": "<f=a>", "schema": PIER, "end": "</f>"}], "triggers": ["<f="]}
    check(driver, {"structural_tag": older}, ["", "<f", f"é<<f{call}{call}."], ["<f=", other, call.replace("1", "3")])
    phrases = [driver.tokenizer.encode(text).ids for text in ["</f>", '"pier":', "}"]]
    start = driver.tokenizer.encode("So <f=").ids
    for seed in range(10):
        text = bytes(driver.ask(call=seed, start=start, phrases=phrases)["bytes"]).decode()
        jsonschema.validate(json.loads(re.match("(?s)So <f=a>(.*)</f>", text)[1]), PIER)

    triggered = {"type": "triggered_tags", "triggers": ["<f="], "tags": [tag("a"), tag("b", {"type": "any_text"})]}
    texts = ["no", "x" + call, call, call + "x" + other, "never"]
    for options, taken in [
        ({"excludes": ["eve"]}, [0, 1, 2, 3]),
        ({"at_least_one": True}, [2, 3]),
        ({"stop_after_first": True}, [0, 1, 2, 4]),
        ({"at_least_one": True, "stop_after_first": True}, [2]),
    ]:
        driver.ask(structural_tag={"format": triggered | options})
        assert [index for index, text in enumerate(texts) if takes(driver, text)] == taken, options


def test_the_other_formats(driver):
    digit, mark = {"type": "regex", "pattern": r"\d"}, {"type": "const_string", "value": "<|mark|>"}
    for form, taken, refused in [
        (tag("a", {"type": "any_text"}, ["!", "?"]), ["<f=a>x?", "<f=a>!"], ["<f=a>x?!", "<f=a>x"]),
        ({"type": "sequence", "elements": [mark, {"type": "star", "content": digit}]}, ["<|mark|>12"], ["1"]),
        ({"type": "or", "elements": [digit, {"type": "grammar", "grammar": 'root ::= "x"+'}]}, ["1", "xx"], ["1x"]),
        ({"type": "repeat", "min": 2, "max": 3, "content": digit}, ["12", "123"], ["1", "1234"]),
        ({"type": "plus", "content": digit}, ["1", "12"], [""]),
        ({"type": "optional", "content": digit}, ["", "1"], ["12"]),
        (
            {"type": "tags_with_separator", "tags": [tag("a", digit)], "separator": ","},
            ["", "<f=a>1</f>,<f=a>2</f>"],
            ["<f=a>1</f>,", "x"],
        ),
    ]:
        check(driver, {"structural_tag": {"format": form}}, taken, refused)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"regex": "(a"}, "the regex has a group that is not closed"),
        ({"regex": "a)(b"}, "the regex has a stray ')'"),
        ({"regex": "[ab]*a[ab]{40}"}, "is too large"),
        ({"grammar": 'root ::= "a"\n\nb ::= c'}, "line 3: the rule 'c' is not defined"),
        ({"grammar": 'a ::= "a"'}, "no rule named 'root'"),
        ({"grammar": "any words"}, "line 1: expected a rule"),
        ({"grammar": 'root ::= "a'}, 'a closing " is missing'),
        ({"grammar": 'root ::= "a" root'}, "cannot be satisfied"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "line 2: the rule 'root' is defined twice"),
        ({"grammar": 'root ::= "a"{10001}'}, "above 10000"),
        ({"grammar": 'root ::= (("a"{9999}){9999}){9999}'}, "is too large"),
        ({"grammar": "root ::= " + "(" * 33 + ")" * 33}, "nest more than 32"),
        ({"grammar": 'root ::= "a"' + "?" * 9999}, "nest more than 32"),
        ({"grammar": "start: A\n%declare A"}, "line 2: %declare is not supported"),
        ({"structural_tag": {}}, "format is missing"),
        ({"structural_tag": {"format": {"type": "token", "token": 1}}}, "format.type is no format"),
        ({"structural_tag": {"format": {"type": "any_text", "max_chars": 1}}}, "max_chars is not supported"),
        ({"structural_tag": {"structures": [tag("a")], "triggers": ["<g"]}}, "exactly one trigger"),
    ],
)
def test_errors_name_their_cause(driver, form, words):
    assert words in driver.try_to_ask(**form)["error"]
