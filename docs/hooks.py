"""MkDocs hooks, which add the API reference, and a page for each file of the repository that the manual links to."""

import ast
import json
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {
    "shoal": "Training, loading, recording and analysis, and the contracts of environments and algorithms.",
    "shoal.algorithms": "Each built-in algorithm, its settings, and the bases that they share.",
    "shoal.networks": "Networks, policies, critics and mixers.",
    "shoal.ops": "Distributions, returns, replay, optimisers and evolution strategies.",
    "shoal.settings": "What the settings of your own algorithm or environment are declared with.",
    "shoal.zebrafish": "The fish's retina, and its mirror image.",
}
FIRST = ("api.jobs.training.train", "api.jobs", "api.policies", "api", "analysis", "contracts", "")
"""How the names begin that lead a page of the API reference, in order."""
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


class Examples(griffe.Extension):
    """griffe shows a docstring's example as code only under the heading `Examples`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def rank(node):
    return next(place for place, start in enumerate(FIRST) if f"{node.module}.{node.names[0].name}".startswith(start))


def api_page(package):
    """In the order of `FIRST`, and then the stub's. Each has its public name as its heading."""
    yield f"# {package}\n\n{PACKAGES[package]} [The examples](../api.md) take a few names as given.\n"
    stub = ast.parse((ROOT / "src" / package.replace(".", "/") / "__init__.pyi").read_text())
    for node in sorted((node for node in stub.body if isinstance(node, ast.ImportFrom)), key=rank):
        for alias in node.names:
            home = f"{package}.{str(node.module).partition('.')[0]}"
            if home in PACKAGES:
                yield f"## {package}.{alias.asname}\n\nThe same as [`{home}.{alias.asname}`]({home}.md).\n"
            elif f"{package}.{alias.asname}" not in PACKAGES:
                source = [*package.split(".")[: len(package.split(".")) + 1 - node.level], node.module, alias.name]
                yield f"::: {'.'.join(filter(None, source))}\n    options:"
                yield f"      heading: {package}.{alias.asname}\n      toc_label: {alias.asname}\n"


def fenced(text, language):
    return f"````{language}\n{text.rstrip()}\n````\n"


def source_page(name):
    path = ROOT / name
    if path.suffix == ".ipynb":
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text("utf-8"))["cells"]]
        return "\n\n".join(fenced(text, "python") if kind == "code" else text for kind, text in cells)
    if path.suffix == ".md":
        return path.read_text("utf-8").replace("](docs/", "](../")
    if path.is_dir():
        parts = [
            f"## {file.name}\n\n{fenced(file.read_text('utf-8'), file.suffix[1:])}" for file in sorted(path.iterdir())
        ]
        return "\n".join([f"# {name}\n", *parts])
    return f"# {name}\n\n{fenced(path.read_text('utf-8'), 'python')}"


def on_files(files, config):
    linked = {name for file in files.documentation_pages() for name in OUTSIDE.findall(file.content_string)}
    for name in sorted(linked):
        files.append(File.generated(config, f"source/{name}.md", content=source_page(name)))
    for package in PACKAGES:
        files.append(File.generated(config, f"api/{package}.md", content="\n".join(api_page(package))))
    return files


def on_page_markdown(markdown, page, **_):
    if posixpath.dirname(page.file.src_uri):
        return markdown
    packages = "\n".join(f"- [`{package}`](api/{package}.md): {about}" for package, about in PACKAGES.items())
    return OUTSIDE.sub(r"](source/\1.md)", markdown).replace("<!-- packages -->", packages)
