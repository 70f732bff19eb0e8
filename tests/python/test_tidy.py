"""The result cache and the batches of scripts/tidy.py may save time, but never hide a finding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "tidy.py"
CONFIG = "Checks: '-*,modernize-use-nullptr'\nWarningsAsErrors: '*'\nHeaderFilterRegex: '.*'\n"
FILES = {
    ".clang-tidy": CONFIG,
    "a.h": "int* pointer = 0;  // NOLINT\n",
    "a.cpp": '#include "a.h"\ntypedef int Number;\n#ifdef FAULT\nint* other = 0;\n#endif\n',
}


def tidy(root, changes=None, flags="", sources=("a.cpp",), batch=()):
    (root / "build").mkdir(parents=True, exist_ok=True)
    for name, text in (FILES | (changes or {})).items():
        (root / name).write_text(text)
    built = root / "a.cpp"
    if batch:
        built = root / "build/Unity/unity_0_cxx.cxx"
        built.parent.mkdir(exist_ok=True)
        built.write_text("".join(f'#include "{root / name}"\n\n' for name in batch))
    command = f'c++ "-I{root}" {flags} -o a.o -c "{built}"'
    entry = {"directory": str(root / "build"), "file": str(built), "command": command}
    (root / "build" / "compile_commands.json").write_text(json.dumps([entry]))
    environment = os.environ | {"XDG_CACHE_HOME": str(root.parent / "cache")}
    return subprocess.run([sys.executable, SCRIPT, *sources], cwd=root, env=environment, capture_output=True, text=True)


def test_a_pass_is_remembered_across_checkouts(tmp_path):
    assert "1 clean, 0 cached" in tidy(tmp_path / "one").stdout
    assert "0 clean, 1 cached" in tidy(tmp_path / "another one").stdout


@pytest.mark.parametrize(
    "change",
    [
        {"changes": {"a.h": "int* pointer = 0;\n"}},
        {"changes": {"a.cpp": '#include "missing.h"\n'}},
        {"changes": {".clang-tidy": CONFIG.replace("nullptr", "using")}},
        {"flags": "-DFAULT"},
        {"flags": "-DFAULT", "batch": ["a.cpp"]},
        {"changes": {"unbuilt.cpp": "int* pointer = 0;\n"}, "sources": ["unbuilt.cpp"]},
    ],
)
def test_a_new_finding_fails_every_time(tmp_path, change):
    assert tidy(tmp_path / "one").returncode == 0
    for _ in range(2):
        result = tidy(tmp_path / "one", **change)
        assert result.returncode == 1
        assert "1 failed" in result.stdout


@pytest.mark.parametrize(
    ("first", "second", "finding"),
    [
        ("", "\nint* other = 0;\n", "b.cpp:2:14: error: use nullptr"),
        ("int* other = 0;\n", "", "a.cpp:1:14: error: use nullptr"),
        (
            '#include "n.h"\nusing n::f;\n',
            '#include "n.h"\nusing n::f;\nint x = f();\n',
            "a.cpp:2:10: error: using decl",
        ),
        ("static int x;\n", "static float x;\n", None),
    ],
)
def test_files_of_one_target_are_judged_as_each_would_be_alone(tmp_path, first, second, finding):
    config = CONFIG.replace("nullptr", "nullptr,misc-unused-using-decls")
    files = {".clang-tidy": config, "n.h": "#pragma once\nnamespace n { int f(); }\n", "a.cpp": first, "b.cpp": second}
    result = tidy(tmp_path / "one", files, sources=["a.cpp", "b.cpp"], batch=["a.cpp", "b.cpp"])
    assert result.returncode == bool(finding)
    assert (finding or "") in result.stdout
    assert ("1 clean, 0 cached, 1 failed" if finding else "2 clean") in result.stdout
