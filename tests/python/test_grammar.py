"""Structured output with real vocabularies, against the `jsonschema` library."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import re
import subprocess
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import UUID4, AnyUrl, BaseModel, DirectoryPath, Field, StringConstraints, TypeAdapter
from tokenizers import Tokenizer
from vocabularies import vocabulary_folder


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, lt=130)
    mood: Literal["happy", "sad", "ça va"]
    nickname: str | None = Field(None, min_length=2, max_length=8)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purr: float = Field(gt=0, lt=1)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: dict[str, bool]


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=3)
    place: tuple[float, float]
    neighbours: list["Home"] = []


class Ticket(BaseModel):
    id: uuid.UUID
    day: datetime.date
    sent: datetime.datetime
    opens: datetime.time
    lasts: datetime.timedelta
    link: AnyUrl
    code: str = Field(pattern=r"^[A-Z]{2}-\d+(/[а-я]+)?$", max_length=9)


HOME = {"pets": [{"kind": "cat", "purr": 0.25}, {"kind": "dog", "tricks": {"sit": True}}], "place": [-1.5, 2e-7]}
TICKET = {"id": str(uuid.UUID(int=7**45)), "day": "2024-02-29", "sent": "2025-01-31T23:59:59.5+01:00"}
TICKET |= {"opens": "08:00:00Z", "lasts": "P1DT2H", "link": "https://example.org/a?b=%20", "code": "AB-12/да"}
MODELS = {
    Person: {"name": 'Zoë "Z" 李\\\n😀 ' + "=" * 80, "age": 129, "mood": "ça va", "nickname": "eight ch"},
    Home: HOME | {"neighbours": [HOME | {"neighbours": [HOME]}]},
    Ticket: TICKET,
}
# Each with a document that satisfies it.
SCHEMAS = {model.__name__: (model.model_json_schema(), document) for model, document in MODELS.items()} | {
    "anything": ({}, {"": [None, True, -0.0, 1e21, {}, [], "\x00\u2028"]}),
    "open": (
        {"properties": {"a": {"const": 1}, "ab": {"type": "null"}}, "additionalProperties": {"type": "string"}},
        {"ab": None, "abc": "x", "é": ""},
    ),
    "overlapping": (
        {"items": {"anyOf": [{"maxLength": 3}, {"enum": ["longer", 7, [1]]}, {"pattern": "^x.*y$"}]}, "minItems": 3},
        ["abc", "longer", "x and y", 7, [1]],
    ),
    "bounds": (
        {
            "prefixItems": [
                {"type": "integer", "exclusiveMinimum": -1000, "maximum": -7.5},
                {"exclusiveMinimum": -0.001, "exclusiveMaximum": 0},
                {"minimum": 99.5, "maximum": 100.25},
                {"type": "integer", "minimum": 2**63, "maximum": 2**64 - 1},
            ],
            "items": False,
            "minItems": 4,
        },
        [-999, -0.0005, 100, 2**64 - 1],
    ),
}


class Driver:
    def __init__(self, process, folder, end, vocabulary=None):
        self.process = process
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.end = self.tokenizer.token_to_id(end)
        self.ask(load=str(folder), vocabulary=vocabulary or self.tokenizer.get_vocab_size() + 100, end=self.end)

    def try_to_ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def ask(self, **request):
        reply = self.try_to_ask(**request)
        assert "error" not in reply, reply["error"]
        return reply


def start_driver(programs):
    command = [programs / "grammar_driver"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


@pytest.fixture(scope="module", params=["smollm", "o200k", "gemma-4"])
def driver(request, programs):
    folder = request.getfixturevalue("smollm") if request.param == "smollm" else vocabulary_folder(request.param)
    with start_driver(programs) as process:
        yield Driver(process, folder, "<eos>" if request.param == "gemma-4" else "<|endoftext|>")


def check_walks(driver, schema, count):
    """Gives the texts of random replies to the schema that the driver has."""
    texts = [bytes(driver.ask(walk=seed)["bytes"]).decode() for seed in range(count)]
    for document in map(json.loads, texts):
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()  # fails on a lone surrogate
        jsonschema.Draft202012Validator(schema).validate(document)
    return texts


def random_schema(rng, depth=0):
    def some(items):
        return rng.sample(items, rng.randint(1, 2))

    def child():
        return rng.choice([True, False, {"$ref": "#"}]) if rng.random() < 0.15 else random_schema(rng, depth + 1)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    keywords = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: some([0, 1.0, 1, 2.5, "", "a", "ab", True, None, [], {"a": 1}]),
        "pattern": lambda: rng.choice(["^a*$", "b", "^(ab|é){1,3}$"]),
        "required": lambda: some(["a", "b", "c"]),
    }
    keywords |= dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: rng.randint(0, 3))
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    keywords |= dict.fromkeys(bounds, lambda: rng.choice([-10, -1.25, -0.1, 0, 0.05, 1, 2.5, 19, 100]))
    keywords |= dict.fromkeys(["minProperties", "maxProperties"], lambda: rng.randint(0, 2))
    keywords["multipleOf"] = lambda: rng.choice([2, 3, 0.25])
    keywords["uniqueItems"] = lambda: True
    keywords["dependentRequired"] = lambda: {rng.choice("abc"): some(["a", "b", "c"])}
    if depth < 2:
        keywords |= dict.fromkeys(["not", "if", "then", "else", "propertyNames"], child)
        keywords["patternProperties"] = lambda: {pattern: child() for pattern in some(["^a", "^.?b", "^..$"])}
        keywords["dependentSchemas"] = lambda: {rng.choice("abc"): child()}
        keywords["properties"] = lambda: {name: child() for name in some(["a", "b", "c"])}
        keywords |= dict.fromkeys(["items", "additionalProperties"], child)
        keywords |= dict.fromkeys(["prefixItems", "anyOf", "oneOf", "allOf"], children)
    return {name: keywords[name]() for name in rng.sample(list(keywords), rng.randint(1, 4))}


@pytest.mark.parametrize("name", SCHEMAS)
def test_random_walks_satisfy_the_schema(driver, name):
    schema, _ = SCHEMAS[name]
    driver.ask(schema=schema)
    for text in check_walks(driver, schema, 40):
        if name == "Ticket":  # pydantic knows more formats
            Ticket.model_validate_json(text)


def test_random_schemas_are_enforced_or_refused(driver):
    rng = random.Random(1)
    schemas = [random_schema(rng) for _ in range(500)]
    enforced = 0
    for schema in schemas:
        if "error" not in driver.try_to_ask(schema=schema):
            check_walks(driver, schema, 4)
            enforced += 1
    assert enforced > len(schemas) / 2


@pytest.fixture(scope="module")
def small_driver(programs, smollm):
    with start_driver(programs) as process:
        yield Driver(process, smollm, "<|endoftext|>")


class Tide(enum.Enum):
    EBB = "ebb"
    FLOOD = "flood"


Code = Annotated[str, StringConstraints(pattern="^[a-z]{3}$")]
# Each with a value of the type, in JSON.
PYDANTIC_TYPES = [
    (dict[Code, int], '{"abc": 1, "xyz": 2}'),
    (dict[Tide, bool], '{"flood": true}'),
    (Annotated[dict[str, int], Field(min_length=1, max_length=3)], '{"a": 1, "b": 2}'),
    (Annotated[int, Field(multiple_of=5, gt=0)], "1005"),
    (Annotated[float, Field(multiple_of=0.25, le=100)], "-2.75"),
    (decimal.Decimal, '"-12.50"'),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], '"123.45"'),
    (ipaddress.IPv6Address, '"2001:db8::1"'),
    (UUID4, '"9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"'),
    (set[uuid.UUID], json.dumps([str(uuid.UUID(int=number)) for number in range(18)])),
    (set[float], "[1.0, 1.05, -2.5]"),
    (set[int | str | None], '[1, "1", null]'),
    (Annotated[set[Annotated[int, Field(ge=1, le=12)]], Field(min_length=12)], json.dumps([*range(12, 0, -1)])),
    (
        Annotated[set[Annotated[str, Field(pattern="^(the|to)[mn]?$")]], Field(min_length=5)],
        '["the", "to", "them", "then", "ton"]',
    ),
    (set[Tide], '["flood", "ebb"]'),
    (Annotated[set[str], Field(min_length=5)], '["ab", "a", "abc", "", "b"]'),
    (Annotated[set[int], Field(min_length=12)], json.dumps([*range(-3, 12)])),
]


@pytest.mark.parametrize(("kind", "example"), PYDANTIC_TYPES)
def test_pydantic_takes_what_its_schema_allows(small_driver, kind, example):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    small_driver.ask(schema=schema)
    assert takes(small_driver, example)
    for text in check_walks(small_driver, schema, 20):
        # pydantic's own schemas of Decimal allow more than it does.
        if "Decimal" not in str(kind):
            adapter.validate_json(text)


def test_an_unknown_format_is_a_note(small_driver):
    small_driver.ask(schema=TypeAdapter(DirectoryPath).json_schema())
    assert takes(small_driver, '"any text"')


def takes(driver, text):
    ids = [*driver.tokenizer.encode(text, add_special_tokens=False).ids, driver.end]
    return driver.ask(follow=ids)["accepted"] == len(ids)


def random_pattern(rng, depth=0):
    def atom():
        if depth < 2 and rng.random() < 0.4:
            opener = rng.choice(["(", "(?=", "(?!"])
            return f"{opener}{random_pattern(rng, depth + 1)})" + rng.choice(["", "*", "?"]) * (opener == "(")
        return rng.choice(["^", "$", "a", "b", "a*", ".", "[ab]+", ".*", "b{2}"])

    return "|".join("".join(atom() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def test_random_patterns_match_what_python_matches(small_driver):
    rng = random.Random(1)
    for pattern in (random_pattern(rng) for _ in range(100)):
        error = small_driver.try_to_ask(schema={"type": "string", "pattern": pattern}).get("error")
        assert error is None or "cannot be satisfied" in error, pattern
        for text in ("".join(rng.choices("aabbc", k=rng.randint(0, 4))) for _ in range(6)):
            assert (error is None and takes(small_driver, f'"{text}"')) == bool(re.search(pattern, text)), (
                pattern,
                text,
            )


@pytest.mark.parametrize("name", SCHEMAS)
def test_valid_documents_are_accepted(driver, name):
    schema, document = SCHEMAS[name]
    jsonschema.validate(document, schema)
    driver.ask(schema=schema)
    for layout in [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]:
        text = json.dumps(document, ensure_ascii=False, **layout)
        ids = [*driver.tokenizer.encode(text, add_special_tokens=False).ids, driver.end]
        accepted = driver.ask(follow=ids)["accepted"]
        assert accepted == len(ids), driver.tokenizer.decode(ids[: accepted + 1])


def test_a_small_model_finishes(programs, smollm):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    prompt = "<|im_start|>user\nAda is 36 and happy. Describe her in JSON.<|im_end|>\n<|im_start|>assistant\n"
    with start_driver(programs) as process, torch.no_grad():
        driver = Driver(process, smollm, "<|im_end|>", model.config.vocab_size)
        driver.ask(schema=Person.model_json_schema())
        reply, cache = [], DynamicCache()
        while driver.end not in reply:
            assert len(reply) < 80, driver.tokenizer.decode(reply)
            unseen = reply[-1:] or driver.tokenizer.encode(prompt).ids
            logits = model(torch.tensor([unseen]), cache=cache).logits[0, -1]
            mask = np.unpackbits(np.array(driver.ask(follow=reply)["mask"], "<u4").view(np.uint8), bitorder="little")
            reply.append(int(np.where(mask, logits, -np.inf).argmax()))
    Person.model_validate_json(driver.tokenizer.decode(reply))
