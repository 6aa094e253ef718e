"""MkDocs hooks that lay the site out like the repository.

The manual links to files outside docs/, such as the README and the examples, and MkDocs knows only that
folder. So docs/ moves down one level, and each file outside it that a page links to becomes a page too.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
LANGUAGES = {".py": "python", ".cc": "cpp", ".h": "cpp", ".toml": "toml"}


def _outside_docs(page: str, link: str) -> str | None:
    """The repository's path of the file that `link` leads to, if that exists and is not in docs/."""
    path = os.path.normpath(os.path.join(os.path.dirname(page), link))
    return path if not path.startswith(("docs/", "../")) and (ROOT / path).is_file() else None


def _page_of(path: str) -> str:
    return path if path.endswith(".md") else f"{path}.md"


def _listing(config: MkDocsConfig, path: str) -> File:
    source = ROOT / path
    text = (
        "---\nsearch:\n  exclude: true\n---\n"
        f"# {path}\n\n````{LANGUAGES.get(source.suffix, 'text')}\n{source.read_text()}````\n"
    )
    return File.generated(config, _page_of(path), content=text)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def in_repository(path: str) -> File:
        return File(path, str(ROOT), config.site_dir, config.use_directory_urls)

    laid_out = Files(
        in_repository(f"docs/{file.src_uri}") if file.src_dir == config.docs_dir else file for file in files
    )
    for path in "README.md", "CHANGELOG.md", "CONTRIBUTING.md":
        laid_out.append(in_repository(path))

    unread = list(laid_out.documentation_pages())
    while unread:
        page = unread.pop()
        for link in LINK.findall(page.content_string):
            target = _outside_docs(page.src_uri, link)
            if target is None or _page_of(target) in laid_out.src_uris:
                continue
            if target.endswith(".md"):
                unread.append(file := in_repository(target))
            else:
                file = _listing(config, target)
            file.inclusion = InclusionLevel.NOT_IN_NAV
            laid_out.append(file)
    return laid_out


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def to_page(link: re.Match[str]) -> str:
        return _page_of(link[0]) if _outside_docs(page.file.src_uri, link[0]) else link[0]

    return LINK.sub(to_page, markdown)
