"""Measures structured output on a sample of JSONSchemaBench: the share accepted, valid answers, and mask time.

DATA is the folder maskbench/data of github.com/guidance-ai/jsonschemabench. TOKENIZER is a folder with a tokenizer.json
that has <|endoftext|>. It needs the tests' build and their Python packages.
"""

import argparse
import collections
import json
import random
import re
import subprocess
import warnings
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import numpy as np
from tokenizers import Tokenizer

DRIVER = Path(__file__).resolve().parents[1] / "build/bin/grammar_driver"
# That folder also has schemas from other benchmarks.
SETS = ("Github_", "Glaiveai2K", "JsonSchemaStore", "Kubernetes", "Snowplow", "WashingtonPost")


class Bench:
    def __init__(self, driver: "subprocess.Popen[str]", folder: Path, walks: int) -> None:
        self.driver, self.walks = driver, walks
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.counts: collections.Counter[str] = collections.Counter()
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)
        self.end = self.tokenizer.token_to_id("<|endoftext|>")
        self.ask(load=str(folder), vocabulary=self.tokenizer.get_vocab_size(), end=self.end)
        self.ask(schema={})  # which indexes the vocabulary

    def ask(self, **request: Any) -> Any:
        assert self.driver.stdout
        print(json.dumps(request), file=self.driver.stdin, flush=True)
        return json.loads(self.driver.stdout.readline())

    def note(self, outcome: str, path: Path, detail: object) -> None:
        self.counts[outcome] += 1
        print(f"{outcome}: {path.stem}: {str(detail)[-200:]}")

    def run(self, path: Path) -> None:
        case = json.loads(path.read_text())
        compiled = self.ask(schema=case["schema"])
        if "error" in compiled:
            return self.note("schemas refused", path, compiled["error"])
        self.counts["schemas accepted"] += 1
        self.seconds["compiling"].append(compiled["seconds"])
        for seed in range(self.walks):
            self.walk(path, case["schema"], seed)
        for test in case.get("tests", []):
            self.follow(path, test)
        return None

    def walk(self, path: Path, schema: Any, seed: int) -> None:
        walk = self.ask(walk=seed)
        if "error" in walk:
            return self.note("walks unfinished", path, walk["error"])
        self.seconds["masks of random walks"] += walk["mask_seconds"]
        try:
            validator = jsonschema.validators.validator_for(schema)(schema)
            error = next(validator.iter_errors(json.loads(bytes(walk["bytes"]))), None)
        except (re.error, RecursionError) as failure:
            return self.note("walks that jsonschema cannot judge", path, failure)
        if error:
            return self.note("walks invalid", path, error.message)
        self.counts["walks valid"] += 1
        return None

    def follow(self, path: Path, test: dict[str, Any]) -> None:
        text = json.dumps(test["data"], ensure_ascii=False).encode(errors="replace").decode()
        ids = [*self.tokenizer.encode(text, add_special_tokens=False).ids, self.end]
        followed = self.ask(follow=ids)
        is_allowed = followed.get("accepted") == len(ids)
        if test["valid"]:
            self.seconds["masks of valid instances"] += followed.get("mask_seconds", [])
        elif is_allowed:
            return self.note("invalid instances allowed", path, text)
        self.counts[f"{'valid' if test['valid'] else 'invalid'} instances {'allowed' if is_allowed else 'masked'}"] += 1
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--sample", type=int, default=2000, help="schemas")
    parser.add_argument("--walks", type=int, default=2, help="random answers to each")
    parser.add_argument("--driver", type=Path, default=DRIVER)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # about the schemas' own patterns and drafts
    paths = sorted(path for path in options.data.glob("*.json") if path.name.startswith(SETS))
    with subprocess.Popen([options.driver], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as driver:
        bench = Bench(driver, options.tokenizer, options.walks)
        for path in random.Random(1).sample(paths, options.sample):
            bench.run(path)
    print(f"\n{options.sample} of {len(paths)} schemas, and a vocabulary of {bench.tokenizer.get_vocab_size()}")
    for outcome, count in sorted(bench.counts.items()):
        print(f"{count:8} {outcome}")
    for work, seconds in bench.seconds.items():
        median, high, most = 1e6 * np.percentile(seconds, [50, 99, 100])
        print(f"{work} ({len(seconds)}): median {median:.0f} µs, p99 {high:.0f} µs, most {most:.0f} µs of CPU time")


if __name__ == "__main__":
    main()
