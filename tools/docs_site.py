"""MkDocs hooks that add the README, the API reference and the linked source files to the site.

The pages are written to be read in the repository too, so their links are relative to it.
"""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
WIDE = ".md-grid { max-width: 72rem }"  # The samples have lines of 100 characters.
LOCAL_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


class HideInternals(griffe.Extension):
    """Keeps undocumented dunders, and how `__init__` sets an attribute, out of the reference."""

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        for name, member in list(cls.members.items()):
            if member.is_special and not member.docstring and name != "__init__":
                cls.del_member(name)
            elif isinstance(member, griffe.Attribute) and "class-attribute" not in member.labels:
                member.value = None


def public_modules() -> list[str]:
    """The dotted name of each module of Loom that is not private."""
    paths = (path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("loom/**/*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return sorted(name for name in names if "._" not in name)


def on_config(config: MkDocsConfig) -> None:
    """List a reference page for each public module."""
    config.nav.append({"API reference": [{n: f"reference/{n}.md"} for n in public_modules()]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Replace the manual's pages with their form for the site, and add the generated ones."""
    pages = {f"reference/{name}.md": f"# {name}\n\n::: {name}\n" for name in public_modules()}
    pages["wide.css"] = WIDE
    written = ROOT_PAGES | {path: path.name for path in DOCS.glob("*.md")}
    for path, name in written.items():
        pages[name], sources = relinked(path)
        pages |= {address(source): source_page(source) for source in sources if source.exists()}
    for name, content in pages.items():
        if original := files.get_file_from_path(name):
            files.remove(original)
        files.append(File.generated(config, name, content=content))


def relinked(page: Path) -> tuple[str, list[Path]]:
    """The page's text with links that work on the site, and the source files that it links to."""
    text = page.read_text("utf-8").replace("```python no-run", "```python")
    targets = {link: (page.parent / link).resolve() for link in LOCAL_LINK.findall(text)}
    sources = [path for path in targets.values() if address(path).startswith("source/")]
    return LOCAL_LINK.sub(lambda link: address(targets[link[0]]), text), sources


def address(path: Path) -> str:
    """Where a file or a folder of the repository is on the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return ROOT_PAGES.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def source_page(path: Path) -> str:
    """A page that shows a source file, or every Python file in a folder. Searches skip it."""
    page = f"---\nsearch:\n  exclude: true\n---\n# {path.relative_to(ROOT).as_posix()}\n"
    for file in sorted(path.glob("*.py")) if path.is_dir() else [path]:
        heading = f"\n## `{file.name}`\n" if path.is_dir() else ""
        page += f"{heading}\n``````{file.suffix[1:]}\n{file.read_text('utf-8')}``````\n"
    return page
