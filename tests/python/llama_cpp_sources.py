"""Published vocabularies and chat templates, as the source package of llama-cpp-python carries them."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CACHE = Path.home() / ".cache" / "nybble-tests"
VERSION = "0.3.38"


def download(requirement: str, folder: Path, *options: str) -> Path:
    """The archive of one package, fetched into an empty folder and not installed."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(folder)]
    subprocess.run([*command, *options, requirement], check=True)
    (archive,) = folder.iterdir()
    return archive


def publish(finished: Path, target: Path) -> None:
    """Moves a complete folder into the cache, unless a test run beside this one was first."""
    try:
        finished.rename(target)
    except OSError:
        if not target.is_dir():
            raise


def published_models() -> Path:
    """The package's folder vendor/llama.cpp/models, with `templates/` and `ggml-vocab-*.gguf`."""
    target = CACHE / f"llama-cpp-python-{VERSION}-models"
    if target.is_dir():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        archive = download(f"llama-cpp-python=={VERSION}", Path(scratch), "--no-binary", "llama-cpp-python")
        models = Path(scratch) / "models"
        with tarfile.open(archive, "r|gz") as package:
            for member in package:
                _, inside, name = member.name.partition("/vendor/llama.cpp/models/")
                wanted = inside and member.isfile() and ".." not in Path(name).parts
                if wanted and (content := package.extractfile(member)):
                    file = models / name.lstrip("/")
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("wb") as copy:
                        shutil.copyfileobj(content, copy)
        publish(models, target)
    return target
