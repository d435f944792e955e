"""The public corpora, fetched from the Hugging Face Hub at a pinned revision and checked."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import huggingface_hub as hub

from dropout_decay.base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Download:
    repository: str
    revision: str
    file: str
    size: int
    sha256: str
    max_rows: int | None = None


DOWNLOADS = {
    "wikitext103": Download(
        repository="Salesforce/wikitext",
        revision="b08601e04326c79dfdd32d625aee71d232d685c3",
        file="wikitext-103-raw-v1/train-00001-of-00002.parquet",
        size=157_088_770,
        sha256="ba090ac30dbf5461e8dcbdd1a1b8e6f3cf9c2c756d64f0c1220450acd514f720",
    ),
    "tinystories": Download(
        repository="roneneldan/TinyStories",
        revision="f54c09fd23315a6f9c86f9dc80f725de7d8f9c64",
        file="data/train-00000-of-00004-2d5a1467fff1081b.parquet",
        size=248_731_111,
        sha256="77cf780cebe52b6e83e3a2ac84bc56d8059363113e41d17a023f1d8b2ed0fc0b",
    ),
    "openwebtext10k": Download(
        repository="Skylion007/openwebtext",
        revision="b4325f019c648b1641a1784748667e8b74e5e064",
        file="plain_text/train-00000-of-00080.parquet",
        size=302_848_326,
        sha256="caed9f4b7053d7cd4d1a13ce9ec9224d84a3bba1f11579193562a7e31ebe656e",
        max_rows=10_000,
    ),
}


def fetch(download: Download, spare_folder: Path) -> Path:
    """The file's path in the Hub's own cache. Other programs share that, so nothing in it is ever changed.

    If the copy there is not the pinned one, the file is fetched into `spare_folder` instead.
    """
    repository, file, revision = download.repository, download.file, download.revision
    url = hub.hf_hub_url(repository, file, repo_type="dataset", revision=revision)
    by_hand = f"fetch {url} ({download.size:,} bytes) elsewhere and pass it with --corpus {Path(file).name}"
    for folder in (None, spare_folder):
        where: dict[str, Any] = {"repo_type": "dataset", "revision": revision, "cache_dir": folder}
        try:
            if not hub.try_to_load_from_cache(repository, file, **where):
                # Offline this fails at once, where the download would go on retrying.
                hub.get_hf_file_metadata(url)
            path = Path(hub.hf_hub_download(repository, file, **where))
        except Exception as error:  # The Hub's HTTP and Xet clients have no base class in common.
            cause = " ".join(str(error).split()) or type(error).__name__
            raise InputError(f"Cannot download {repository} ({cause}). Try again, or {by_hand}.") from error
        if not (fault := _fault(path, download)):
            return path
    # Left there, the bad copy would be returned every time.
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    raise InputError(f"The download of {repository} {fault}. Try again, or {by_hand}.")


def _fault(path: Path, download: Download) -> str | None:
    if (size := path.stat().st_size) != download.size:
        return f"has {size:,} bytes instead of {download.size:,}"
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return None if sha256 == download.sha256 else f"has SHA-256 {sha256} instead of {download.sha256}"
